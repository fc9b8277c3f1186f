# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# What the source and the binary packages are built with. The caller defines fill_in, and a
# build_<kind> that makes a package under $work from the files in $stage/root.

# shellcheck source=scripts/lib.sh
. "$(dirname "${BASH_SOURCE[0]}")/../scripts/lib.sh"

PATH=$PATH:/usr/sbin:/sbin
umask 022
unset MAKEFLAGS MFLAGS MAKELEVEL

utc() { date --utc --date "@$1" +%Y%m%d%H%M%S; }

# A later commit has a later version, and a later build of one commit a later revision.
# `git archive` leaves no history, but gives its files the time of the commit.
committed=$(git --git-dir="$TOP/.git" log -1 --format=%ct 2>/dev/null || stat -c %Y "$TOP/Cargo.toml")
version=$(sed -n '/^version = /{s/.*"\(.*\)"/\1/p;q}' "$TOP/Cargo.toml").$(utc "$committed")
revision=$(utc "${SOURCE_DATE_EPOCH:-$(date +%s)}")

# The caller adds its own expressions.
fill_in_version() { sed -i -e "s/@VERSION@/$version/g; s/@REVISION@/$revision/g" "$@"; }

# begin DIRECTORY
begin() {
	mkdir -p "$1"
	out=$(realpath "$1")
	work=$(mktemp -d)
	trap 'rm -rf "$work"' EXIT
	stage=$work/stage
}

# deb_from CONTROL SCRIPT...
deb_from() {
	local control=$stage/root/DEBIAN
	install -D -t "$control" "${@:2}"
	grep -v '^#' "$1" >"$control/control"
	fill_in "$control"/*
	dpkg-deb --root-owner-group -Zxz --build "$stage/root" "$work"
}

# rpm_from SPEC OPTION...
rpm_from() {
	cp "$1" "$stage"
	fill_in "$stage"/*.spec
	rpmbuild -bb --define "_topdir $work" --define "_sourcedir $stage" "${@:2}" "$stage"/*.spec
}

# finish KIND
finish() {
	local package
	logged "$out/$1.log" "build_$1"
	rm "$out/$1.log"
	package=$(find "$work" -name "*.$1")
	mv "$package" "$out"
	echo "$out/${package##*/}"
}
