# SPDX-License-Identifier: GPL-2.0
# packaging/build has laid out the package's files under root/.

%global module ko2iblnd-rust
%global source_dir /usr/src/%{module}-%{version}

Name:           %{module}-dkms
Version:        @VERSION@
Release:        1
Summary:        Lustre's LNet driver for InfiniBand and RoCE, in Rust (DKMS source)
License:        GPL-2.0-only AND (MIT OR Apache-2.0) AND Unicode-3.0
BuildArch:      noarch
Requires:       dkms >= 3.0.11, binutils, kmod, make
Requires(preun): dkms
Recommends:     bindgen-cli, o2ibctl, rust, rust-src

%description
A replacement for the ko2iblnd kernel module. It is installed beside Lustre's
own, and modprobe prefers it until this package is removed. It needs rustc
with its library's source, bindgen, and Lustre's source.

%install
mkdir -p %{buildroot}
cp -a %{_sourcedir}/root/. %{buildroot}

# After the transaction, so that an upgrade has removed the old version first.
%posttrans
dkms add -m %{module} -v %{version} || :
dkms install -m %{module} -v %{version} || :
%{source_dir}/scripts/notice

%preun
dkms remove -m %{module} -v %{version} --all || :

%files
%{source_dir}
/usr/sbin/ko2iblnd-hardware-check
%config(noreplace) /etc/default/%{module}
%doc /usr/share/doc/%{name}
