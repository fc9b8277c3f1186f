# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Locations and helpers shared by the scripts in this directory.

TOP=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
CACHE=${KO2IBLND_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/ko2iblnd}
CACHE=$(realpath -m -s "$CACHE")
export TOP CACHE

say() { printf '==> %s\n' "$*" >&2; }
die() { printf 'error: %s\n' "$*" >&2; exit 1; }

# Whether scripts/buildroot can supply a tool that this machine lacks.
can_enter_root() { [[ -z ${KO2IBLND_IN_ROOT:-} && $(uname -m) == x86_64 ]] && command -v apt-get >/dev/null; }

# Hold the lock NAME until this process exits.
lock() {
	local fd
	mkdir -p "$CACHE/locks"
	exec {fd}>"$CACHE/locks/$1"
	flock -n "$fd" || { say "waiting for another build of $1"; flock "$fd"; }
}

# logged LOG COMMAND...: run COMMAND with its output in LOG, printing a
# progress line twice a minute and the end of LOG on failure.
logged() {
	local log=$1 pid start=$SECONDS next=30
	shift
	mkdir -p "$(dirname "$log")"
	"$@" >"$log" 2>&1 &
	pid=$!
	while kill -0 "$pid" 2>/dev/null; do
		sleep 0.2
		if ((SECONDS - start >= next)); then
			printf '    %4ds  %s\n' "$next" "$(tail -n 1 "$log" | cut -c 1-70)" >&2
			next=$((next + 30))
		fi
	done
	wait "$pid" || { tail -n 40 "$log" >&2; die "$1 failed; the full log is $log"; }
}

# Print a directory in the cache for what the tool NAME derives from this checkout.
checkout_cache() {
	local dir
	dir=$CACHE/builds/$1-$(sha256sum <<<"$TOP" | cut -c 1-16)
	mkdir -p "$dir"
	touch "$dir"
	echo "$dir"
}
