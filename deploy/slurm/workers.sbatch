#!/usr/bin/env bash
#SBATCH --job-name=kshot-worker
#SBATCH --array=1-4
#SBATCH --cpus-per-task=4
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@60
#SBATCH --open-mode=append
# Given DIR and the coordinator's job id, it computes for that coordinator, wherever it is started again.
set -euo pipefail
state=$1/state
coordinator=$2
export KSHOT_TOKEN_FILE=$state/worker.token KSHOT_CERTIFICATE=$state/certificate.pem

worker=
reach() { cat "$state/reach" 2> /dev/null || true; }
# Slurm may have forgotten a job that has ended. Any other failure to answer is no reason to give up the node.
has_ended() { listed=$(squeue --noheader --jobs="$coordinator" 2>&1) && [[ -z $listed ]] || [[ $listed == *"Invalid job id"* ]]; }
# It finishes its tasks first.
drain() { [[ -z $worker ]] || { kill "$worker" 2> /dev/null; wait "$worker"; } || true; }
trap drain EXIT
trap 'exit 143' TERM
# Its time is nearly up.
trap 'drain; has_ended || scontrol requeue "$SLURM_JOB_ID"; exit' USR1

until has_ended; do
    known=$(reach)
    if [[ -z $known ]]; then
        sleep 5
        continue
    fi
    kshot-worker --coordinator "${known% *}" --threads "${SLURM_CPUS_PER_TASK:-1}" &
    worker=$!
    while [[ $(reach) == "$known" ]] && kill -0 "$worker" 2> /dev/null; do sleep 1; done
    kill "$worker" 2> /dev/null || true
    # One that a signal has killed is started again. One that has failed by itself has said why.
    wait "$worker" || (($? > 128)) || [[ $(reach) != "$known" ]]
    worker=
done
