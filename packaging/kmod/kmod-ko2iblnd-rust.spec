# SPDX-License-Identifier: GPL-2.0
# packaging/build-kmod has laid out the package's files under root/.

# Stripping would remove the module's signature. RHEL 8 cannot read every newer compression.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
%global _binary_payload w6.xzdio

Name:           kmod-ko2iblnd-rust-@KERNEL@
Version:        @VERSION@
Release:        @REVISION@.lustre@LUSTRE@
Summary:        Lustre's LNet driver for InfiniBand and RoCE, in Rust
License:        GPL-2.0-only
# It must not hold back an update of the kernel or of Lustre: the C driver takes over instead.
AutoReqProv:    no
Requires:       bash, kmod
Recommends:     o2ibctl
Conflicts:      ko2iblnd-rust-dkms

%description
A replacement for the ko2iblnd kernel module, built for Linux @RELEASE@ and
Lustre @LUSTRE@. modprobe loads it on each kernel that it fits.

%install
mkdir -p %{buildroot}
cp -a %{_sourcedir}/root/. %{buildroot}

# After the transaction, so that an upgrade has removed the old version first.
%posttrans
@SCRIPTS@/install-module register @RELEASE@

%preun
@SCRIPTS@/install-module unregister @RELEASE@

%postun
[ ! -e /lib/modules/@RELEASE@/modules.dep ] || depmod @RELEASE@

%files
%dir /usr/lib/ko2iblnd-rust
@HOME@
/lib/modules/@RELEASE@/ko2iblnd-rust
