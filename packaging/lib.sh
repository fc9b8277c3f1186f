# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# What the source and the binary packages are built with. The caller defines fill_in, and a
# build_<kind> that makes a package under $work from the files in $stage/root.

# shellcheck source=scripts/lib.sh
. "$(dirname "${BASH_SOURCE[0]}")/../scripts/lib.sh"

PATH=$PATH:/usr/sbin:/sbin
umask 022
unset MAKEFLAGS MFLAGS MAKELEVEL
# shellcheck disable=SC2034 # for fill_in
version=$(sed -n '/^version = /{s/.*"\(.*\)"/\1/p;q}' "$TOP/Cargo.toml")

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
