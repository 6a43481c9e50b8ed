#!/usr/bin/env bash
#SBATCH --job-name=kshot-coordinator
#SBATCH --cpus-per-task=2
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append
# Given DIR and the arguments of `kshot submit`, it keeps that job until its outputs are in DIR.
set -euo pipefail
folder=$1
state=$folder/state
shift
host=${KSHOT_HOST:-$(hostname)}
export KSHOT_TOKEN_FILE=$state/admin.token KSHOT_CERTIFICATE=$state/certificate.pem

# A second launch must not take the certificate away from a coordinator that is running.
mkdir -p "$state"
flock --nonblock "$state/lock" true || { echo "error: $state is in use" >&2; exit 1; }
# This may be another node than the last time.
rm -f "$state"/{certificate.pem,address,reach}
kshot certificate --state "$state" "$host" &> /dev/null
kshot coordinator --state "$state" --listen "${KSHOT_LISTEN:-0.0.0.0}:0" --data-root / &
coordinator=$!
trap 'rm -f "$state/reach"; kill "$coordinator" 2> /dev/null; wait "$coordinator"' EXIT
trap 'exit 143' TERM
# Its time is nearly up.
trap 'scontrol requeue "$SLURM_JOB_ID"; exit' USR1

until [[ -e $state/address ]]; do
    kill -0 "$coordinator"
    sleep 0.1
done
address=$(< "$state/address")
export KSHOT_COORDINATOR=$host:${address##*:}
echo "$KSHOT_COORDINATOR $(date +%s%N)" > "$state/reach.new"
mv "$state/reach.new" "$state/reach"
echo "the dashboard is at https://$KSHOT_COORDINATOR"

follow() {
    # Under its key, a job is submitted only once.
    id=$(kshot submit --key slurm "$@")
    kshot resume "$id" > /dev/null
    kshot watch "$id"
    kshot fetch "$id" --out "$folder" > /dev/null
}
# In the background, so that the traps do not wait for it.
follow "$@" &
status=0
wait $! || status=$?
# Slurm's SIGTERM may have reached the commands first, and then the workers must stay for the next start.
[[ $(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) != RUNNING ]] || scancel "$(< "$folder/logs/workers.id")"
exit $status
