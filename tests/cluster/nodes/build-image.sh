#!/usr/bin/env bash
# Build a Dockerfile on a stand-in base, without Docker, into an archive for `cluster.sh load`.
set -euo pipefail
# shellcheck source-path=SCRIPTDIR source=common.sh
source "$(dirname "$(readlink -f "$0")")/common.sh"
(($# >= 4)) || die "usage: build-image.sh NAME BASE DOCKERFILE [BUILDAH-OPTION...] CONTEXT"
image=localhost/$1:dev archive=$CLUSTER_CACHE/images/$1.tar
rm -f "$archive"
buildah bud --quiet --isolation chroot --pull-never --build-arg "BASE=localhost/$2:dev" \
  -t "docker-archive:$archive:$image" -f "$3" "${@:4}" >/dev/null
log "built $image"
