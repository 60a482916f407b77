.PHONY: cluster-tools test-cluster

# Needs root on Debian 12 with cgroup v1, apt and micromamba. It installs the rest under ~/.cache.
cluster-tools:
	@command -v micromamba >/dev/null || { echo "Install micromamba: it brings Kubernetes from conda-forge." >&2; exit 1; }
	tests/cluster/nodes/install.sh

test-cluster: install cluster-tools
	tests/cluster/run.sh
