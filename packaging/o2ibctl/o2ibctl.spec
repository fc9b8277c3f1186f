# SPDX-License-Identifier: GPL-2.0
# packaging/build-o2ibctl has laid out the package's files under root/.

%global debug_package %{nil}
%global __os_install_post %{nil}
%global _build_id_links none

Name:           o2ibctl
Version:        @VERSION@
Release:        @REVISION@
Summary:        Diagnosis and monitoring for Lustre's InfiniBand driver
License:        GPL-2.0-only AND LGPL-2.1-or-later AND MIT AND BSD-3-Clause AND BSL-1.0
Recommends:     iproute, kmod

%description
Shows the state of the Rust ko2iblnd, checks its settings, and names peers
that are dead, slow or misconfigured. With a systemd timer, Prometheus alert
rules and a Grafana dashboard.

%install
mkdir -p %{buildroot}
cp -a %{_sourcedir}/root/. %{buildroot}

%post
[ ! -d /run/systemd/system ] || systemctl daemon-reload || :

%preun
[ "$1" != 0 ] || /usr/share/o2ibctl/stop-metrics

%files
/usr/bin/o2ibctl
/usr/lib/systemd/system/*
/usr/share/o2ibctl
/usr/share/bash-completion/completions/*
/usr/share/fish/vendor_completions.d/*
/usr/share/zsh/site-functions/*
%doc /usr/share/man/man1/*
%doc /usr/share/doc/o2ibctl
