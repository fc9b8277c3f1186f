# SPDX-License-Identifier: GPL-2.0
# packaging/build-kmod has laid out the package's files under root/.

# Stripping would remove the module's signature. RHEL 8 cannot read every newer compression.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
%global _binary_payload w6.xzdio

Name:           kmod-ko2iblnd-rust-@KERNEL@
Version:        @VERSION@
Release:        lustre@LUSTRE@
Summary:        Lustre's LNet driver for InfiniBand and RoCE, in Rust
License:        GPL-2.0-only
# It must not hold back an update of the kernel or of Lustre: the C driver takes over instead.
AutoReqProv:    no
Requires:       bash, kmod
Recommends:     o2ibctl
Conflicts:      ko2iblnd-rust-dkms

%description
A replacement for the ko2iblnd kernel module, built for Linux @RELEASE@ and
Lustre @LUSTRE@. modprobe prefers it on each installed kernel that it fits.

%install
mkdir -p %{buildroot}
cp -a %{_sourcedir}/root/. %{buildroot}

%posttrans
@HOME@/install-module select

%preun
[ "$1" != 0 ] || @HOME@/install-module select @RELEASE@

# These run after weak-modules has linked Lustre's modules into a new kernel.
%transfiletriggerin -- /lib/modules /usr/lib/modules
cat >/dev/null
@HOME@/install-module select

%transfiletriggerpostun -- /lib/modules /usr/lib/modules
@HOME@/install-module select

%files
%dir /usr/lib/ko2iblnd-rust
@HOME@
