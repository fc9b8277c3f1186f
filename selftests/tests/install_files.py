# SPDX-License-Identifier: GPL-2.0
"""What `make install`, `make uninstall` and the packages do to files, under DESTDIR."""

from bed import NO_GUESTS, TOP, host, test
from install import checkout, fake_module, make, output, package, put, refusal, scratch

RELEASE = "6.12.0+site"
OURS = {"implementation": "rust", "lnet_core": "lustre"}
INSTALLED = f"lib/modules/{RELEASE}/ko2iblnd-rust/ko2iblnd.ko"
ADDED = {
    INSTALLED,
    INSTALLED.replace(".ko", "-rust-local.ko"),
    "etc/depmod.d/ko2iblnd-rust.conf",
    "lib/modprobe.d/00-ko2iblnd-rust.conf",
    "usr/lib/ko2iblnd-rust/load-module",
}


def module(path, release=RELEASE, **fields):
    fake_module(path, release, **fields)


def site(bed, directory="extra/lustre/net"):
    """Return a built checkout, and a root with Lustre's driver in `directory`."""
    top, root = checkout(bed), scratch(bed)
    module(top / "ko2iblnd.ko", **OURS)
    module(root / "lib/modules" / RELEASE / directory / "ko2iblnd.ko")
    put(root / "etc/modprobe.d/ko2iblnd.conf", "options ko2iblnd peer_credits=32\n")
    host("depmod", "-b", root, RELEASE)
    return top, root


def files(root):
    found = (path for path in root.rglob("*") if path.is_file())
    return {
        str(path.relative_to(root)): path.read_bytes()
        for path in found
        if not path.name.startswith("modules.")
    }


def chosen(root, field="implementation"):
    return host("modinfo", "-b", root, "-k", RELEASE, "-F", field, "ko2iblnd").strip()


@test(topology=NO_GUESTS, cases={"rpm": "extra/lustre/net", "deb": "updates/kernel/net"})
def ours_wins_until_uninstalled(bed, directory):
    top, root = site(bed, directory)
    before = files(root)
    for _ in range(2):
        output(make(top, "install", DESTDIR=root))
    assert chosen(root) == "rust"
    after = files(root)
    assert after.keys() - before.keys() == ADDED
    assert before.items() <= after.items()
    output(make(top, "uninstall", DESTDIR=root))
    assert files(root) == before
    assert directory in chosen(root, "filename")
    assert "Nothing is installed" in output(make(top, "uninstall", DESTDIR=root))


@test(topology=NO_GUESTS)
def staging_gets_no_index(bed):
    top, _ = site(bed)
    stage = scratch(bed) / "a b"
    output(make(top, "install", DESTDIR=stage))
    assert files(stage).keys() == ADDED
    assert not list(stage.rglob("modules.*"))


@test(topology=NO_GUESTS)
def uninstalling_one_kernel_keeps_the_other(bed):
    top, root = site(bed)
    output(make(top, "install", DESTDIR=root))
    kept = files(root)
    module(top / "ko2iblnd.ko", "7.0.0", **OURS)
    output(make(top, "install", DESTDIR=root))
    both = files(root)
    assert len(both) == len(kept) + 2
    assert make(top, "uninstall", DESTDIR=root, KDIR="absent").returncode
    assert files(root) == both
    put(top / "kernel/include/generated/utsrelease.h", '#define UTS_RELEASE "7.0.0"\n')
    output(make(top, "uninstall", DESTDIR=root, KDIR="kernel"))
    assert files(root) == kept


WRONG_BUILDS = {
    "standin": (OURS | {"lnet_core": "standin"}, "test fixture"),
    "faults": (OURS | {"fault_hooks": "yes"}, "without FAULTS=1"),
    "c-driver": ({}, "not this driver"),
    "unbuilt": (None, "not built"),
}


@test(topology=NO_GUESTS, cases=WRONG_BUILDS)
def wrong_build_is_refused(bed, case):
    fields, reason = case
    top, root = site(bed)
    before = files(root)
    (top / "ko2iblnd.ko").unlink()
    if fields is not None:
        module(top / "ko2iblnd.ko", **fields)
    assert reason in refusal(make(top, "install", DESTDIR=root))
    assert files(root) == before


@test(topology=NO_GUESTS, cases={"install": "install", "uninstall": "uninstall"})
def files_of_others_are_left_alone(bed, target):
    top, root = site(bed)
    module(root / INSTALLED)
    before = files(root)
    assert "not this driver" in refusal(make(top, target, DESTDIR=root))
    assert files(root) == before
    (root / INSTALLED).unlink()
    (root / INSTALLED).symlink_to(top / "ko2iblnd.ko")
    assert "DKMS manages" in refusal(make(top, target, DESTDIR=root))
    assert (root / INSTALLED).is_symlink()


@test(topology=NO_GUESTS)
def signed_after_stripping(bed):
    top, root = site(bed)
    source = host(TOP / "scripts/guest-kernel", "source").strip()
    tool, key, certificate = top / "kernel/scripts/sign-file", top / "key", top / "certificate"
    put(top / "kernel/.config", 'CONFIG_MODULE_SIG_HASH="sha512"\n')
    tool.parent.mkdir()
    host("gcc", "-o", tool, f"{source}/scripts/sign-file.c", "-lcrypto")
    request = ("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=Site")
    host(*request, "-keyout", key, "-outform", "DER", "-out", certificate)
    common = {"DESTDIR": root, "KDIR": "kernel", "SIGN_KEY": key, "INSTALL_MOD_STRIP": 1}
    before = files(root), (top / "ko2iblnd.ko").read_bytes()

    assert "SIGN_CERT" in refusal(make(top, "install", **common))
    assert make(top, "install", SIGN_CERT="absent", **common).returncode
    assert files(root) == before[0]

    output(make(top, "install", SIGN_CERT=certificate, **common))
    assert (chosen(root, "signer"), chosen(root, "sig_hashalgo")) == ("Site", "sha512")
    assert b".debug_info" not in (root / INSTALLED).read_bytes()
    assert (top / "ko2iblnd.ko").read_bytes() == before[1]


@test(topology=NO_GUESTS)
def packages_hold_the_same_sources_and_nothing_of_lustre(bed):
    top = scratch(bed)
    host("dpkg-deb", "--extract", package("deb", top), top / "deb")
    listed = host("rpm", "--query", "--list", "--package", package("rpm", top)).split()
    in_deb = {f"/{name}" for name in files(top / "deb") if "/doc/" not in name}
    in_rpm = {n for n in listed if "/doc/" not in n and not (top / "deb" / n[1:]).is_dir()}
    assert in_deb == in_rpm
    sources = {name.split("/", 4)[4] for name in in_deb if name.startswith("/usr/src/")}
    assert {
        "dkms.conf",
        "Kbuild",
        "src/ko2iblnd_main.rs",
        "portable/vendor/pinned-init/src/lib.rs",
    } <= sources
    assert not [n for n in sources if n.startswith("selftests") or n.endswith((".o", ".ko"))]
    assert {name for name in in_deb if not name.startswith("/usr/src/")} == {
        "/etc/default/ko2iblnd-rust",
        "/usr/lib/systemd/system/ko2iblnd-rebuild.service",
        "/usr/lib/systemd/system/multi-user.target.wants/ko2iblnd-rebuild.service",
        "/usr/sbin/ko2iblnd-rebuild",
    }
