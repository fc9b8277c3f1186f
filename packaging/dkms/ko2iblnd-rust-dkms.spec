# SPDX-License-Identifier: GPL-2.0
# packaging/build has laid out the package's files under root/.

%global module ko2iblnd-rust
%global source_dir /usr/src/%{module}-%{version}

Name:           %{module}-dkms
Version:        @VERSION@
Release:        @REVISION@
Summary:        Lustre's LNet driver for InfiniBand and RoCE, in Rust (DKMS source)
License:        GPL-2.0-only AND (MIT OR Apache-2.0) AND Unicode-3.0
BuildArch:      noarch
AutoReqProv:    no
Requires:       bash, binutils, dkms >= 3.0.11, kmod, make, util-linux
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
/usr/sbin/ko2iblnd-rebuild --auto

%preun
dkms remove -m %{module} -v %{version} --all || :
%{source_dir}/scripts/install-module disable

# A kernel, Lustre or an RDMA stack has come or gone. These run after every %%posttrans, and so
# after DKMS has built the others.
%transfiletriggerin -P 1000 -- /lib/modules /usr/lib/modules /usr/src
cat >/dev/null
/usr/sbin/ko2iblnd-rebuild --auto

%transfiletriggerpostun -P 1000 -- /lib/modules /usr/lib/modules /usr/src
[ ! -x /usr/sbin/ko2iblnd-rebuild ] || /usr/sbin/ko2iblnd-rebuild --auto

%files
%{source_dir}
/usr/sbin/ko2iblnd-rebuild
/usr/lib/systemd/system/ko2iblnd-rebuild.service
/usr/lib/systemd/system/multi-user.target.wants/ko2iblnd-rebuild.service
%config(noreplace) /etc/default/%{module}
%doc /usr/share/doc/%{name}
