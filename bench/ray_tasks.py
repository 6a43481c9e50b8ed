"""Prints how many empty tasks Ray Core runs in a second, given a thousand at a time. `cluster.py` runs this."""

import os
import time

import ray


def main() -> None:
    ray.init(num_cpus=len(os.sched_getaffinity(0)), include_dashboard=False, _node_ip_address="127.0.0.1")
    nothing = ray.remote(lambda: None)

    def batch() -> int:
        return len(ray.get([nothing.remote() for _ in range(1000)]))

    batch()
    tasks, start = 0, time.perf_counter()
    while time.perf_counter() - start < 5:
        tasks += batch()
    print(tasks / (time.perf_counter() - start))


if __name__ == "__main__":
    main()
