# Paths and helpers shared by the scripts in this folder. Source it; it runs nothing.
set -euo pipefail
shopt -s inherit_errexit

ROOT=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
# Downloads and images are shared by all checkouts; each checkout has a cluster of its own.
CACHE=${ELASTICJOB_CACHE:-/var/cache/elasticjob}
STATE=$CACHE/cluster-$(printf %s "$ROOT" | sha256sum | cut -c1-8)
TOOLS=$CACHE/tools/bin
PIP=$CACHE/bootstrap/bin/pip
export PATH=$TOOLS:$PATH:/usr/sbin:/sbin KUBECONFIG=$STATE/admin.conf

# Stand-ins carry the public names, so the Dockerfile and the chart's defaults run unchanged.
PYTHON_IMAGE=$(sed -n 's/^ARG PYTHON=//p' "$ROOT/Dockerfile")
ETCD_IMAGE=registry.k8s.io/etcd:3.5.24-0
TRAINER_IMAGE=localhost/trainer:cpu

step() { printf '\033[1m==> %s\033[0m\n' "$*" >&2; }
die() { printf 'error: %s\n' "$*" >&2; exit 1; }

# A short hash of the given files' and folders' contents.
digest() { find "$@" -type f -not -path '*/__pycache__/*' -print0 | sort -z | xargs -0 cat | sha256sum | cut -c1-12; }

# once STAMP KEY TITLE COMMAND...: run the command unless it has already succeeded for this key.
once() (
  stamp=$1.done key=$2 title=$3 started=$SECONDS
  mkdir -p "$(dirname "$stamp")"
  exec 9>"$1.lock"; flock 9
  [[ -f $stamp && $(<"$stamp") == "$key" ]] && exit 0
  step "$title"
  rm -f "$stamp"
  "${@:4}" 9>&-
  echo "$key" >"$stamp"
  echo "    $title: $((SECONDS - started)) s" >&2
)

wait_for() {
  local deadline=$((SECONDS + 120))
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < deadline)) || die "timed out waiting for: $* (logs are in $STATE)"
    sleep 0.3
  done
}
