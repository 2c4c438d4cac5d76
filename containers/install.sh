#!/bin/sh
{ # The braces make a copy that was cut short fail.
# Runs Outpost's `toolkit` from a bundle's own image, on a machine that has only Docker.
#
#   sh BUNDLE/install.sh [FLAGS]     is  toolkit bundle install BUNDLE --activate FLAGS
#   sh STORE/toolkit.sh ARGUMENTS    is  toolkit ARGUMENTS, from the copy that an install leaves in the store
#
# The store is $TOOLKIT_STORE, or ~/.local/share/outpost.
set -eu

image=@IMAGE@
cpu=@CPU@
image_kib=@KIB@
# The checksum and name of each file in the image's archive.
members=@MEMBERS@

fail() {
  printf 'Error: %s\nFix: %s\n' "$1" "$2" >&2
  exit "${3:-1}"
}

bind() {
  quoted=$(printf '%s' "$1" | sed 's/"/""/g')
  printf 'type=bind,"source=%s","target=%s"%s' "$quoted" "$quoted" "${2:+,$2}"
}

require_room() {
  # The engine unpacks the archive and then its layers, and the running server needs some disk too.
  needed=$((2 * image_kib + 262144))
  root=$(docker info --format '{{.DockerRootDir}}')
  free=$(df -Pk "$root" | awk 'NR == 2 { print $4 }')
  [ "${free:-$needed}" -ge "$needed" ] ||
    fail "The image needs $((needed / 1024)) MiB at $root, and $((free / 1024)) MiB is free." "Free some space."
}

load_image() {
  found=$(docker version --format '{{.Server.Arch}}')
  [ "$found" = "$cpu" ] ||
    fail "The bundle is for $cpu processors, and this one is $found." "Create one with this machine's --recipe."
  require_room
  links=$(mktemp -d)
  trap 'rm -rf "$links"' EXIT
  echo "Loading the image." >&2
  printf '%s\n' "$members" | while read -r digest name; do
    blob=$here/blobs/$digest
    [ -f "$blob" ] || blob=$store/blobs/$digest
    [ -f "$blob" ] ||
      fail "Neither the bundle nor $store has blobs/$digest." "Copy it again, or first install the one it was made --since."
    [ "$(sha256sum <"$blob")" = "$digest  -" ] || fail "$blob is damaged." "Copy the bundle again."
    mkdir -p "$links/$(dirname "$name")"
    ln -s "$blob" "$links/$name"
  done
  loaded=$(tar -chf - -C "$links" . | docker load --quiet)
  sync
  docker tag "${loaded##* }" "$image"
}

# The container sees the engine, the store, the files that name the board, and the paths among the arguments.
toolkit() {
  set -- "$image" "$@"
  for word; do
    case $word in
      "$store" | /) ;;
      /*) [ ! -e "$word" ] || set -- --mount "$(bind "$word" readonly)" "$@" ;;
    esac
  done
  [ ! -e /etc/nv_tegra_release ] || set -- --mount "$(bind /etc/nv_tegra_release readonly)" "$@"
  for group in $(id -G); do
    set -- --group-add "$group" "$@"
  done
  # By name, so that no key is on a command line. The image's own values are for a server, and give way.
  for name in $(env | sed -n 's/^\(TOOLKIT_[A-Z_]*\)=.*/\1/p') TOOLKIT_HOST TOOLKIT_RECIPE TOOLKIT_KERNEL_PACK; do
    set -- --env "$name" "$@"
  done
  docker run --rm --pull never --no-healthcheck --log-driver none --network host --pid host \
    --user "$(id -u):$(id -g)" --security-opt systempaths=unconfined @GPU_FLAGS@ \
    --mount "$(bind "$socket")" --env "DOCKER_HOST=unix://$socket" --mount "$(bind "$store")" \
    --env CUDA_VISIBLE_DEVICES --env OUTPOST_INSTALLER=1 "$@"
}

for word; do
  case $word in
    --store | --store=*) fail "This script takes no --store." "Name the store in TOOLKIT_STORE." 2 ;;
  esac
done
command -v docker >/dev/null || fail "There is no docker command." "sudo apt-get install docker.io"
docker version >/dev/null || fail "Docker does not answer." "Start it, and run this with sudo or in the group docker."
socket=${DOCKER_HOST:-unix:///var/run/docker.sock}
socket=${socket#unix://}
[ -S "$socket" ] || fail "Docker's socket is not at $socket." "Set DOCKER_HOST to unix:// and its path."

here=$(CDPATH='' cd -- "$(dirname -- "$0")" && pwd -P)
if [ "${0##*/}" = toolkit.sh ]; then
  store=$here
else
  (cd "$here" && sha256sum -c install.sha256 manifest.sha256 >/dev/null) || fail "$here is damaged." "Copy it again."
  store=${TOOLKIT_STORE:-${XDG_DATA_HOME:-$HOME/.local/share}/outpost}
  (umask 022 && mkdir -p -- "$store")
  store=$(CDPATH='' cd -- "$store" && pwd -P)
  set -- bundle install "$here" --activate "$@"
fi
export TOOLKIT_STORE="$store"

loaded=
docker image inspect "$image" >/dev/null 2>&1 || load_image
# Signals reach `toolkit` through Docker, and this script stays to tidy up after it.
trap : HUP INT TERM
status=0
toolkit "$@" || status=$?
# If its container was killed, so was the process that guards a trial.
[ "$status" -le 128 ] || toolkit bundle recover >&2 || true
if [ -n "$loaded" ] && ! grep -qs "${image##*:}" "$store"/releases/*/manifest.json; then
  docker rmi "$image" >/dev/null
fi
exit "$status"
}
