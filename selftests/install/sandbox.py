# SPDX-License-Identifier: GPL-2.0
"""A throwaway copy of the build root, in which real package managers run without a guest."""

import shutil
import subprocess
from abc import ABC, abstractmethod
from pathlib import Path

from bed import Bed, Skip, host

from . import put, scratch

PROGRAMS = ("bash", "env", "python3", "sh")
ENTER = """
mount -t overlay -o "userxattr,lowerdir=/,upperdir=$1/upper,workdir=$1/work" overlay "$1/root"
mount --rbind /dev "$1/root/dev"
mount --rbind /proc "$1/root/proc"
mount --bind "$1/share" "$1/root/mnt"
exec chroot "$1/root" env -i PATH=/usr/sbin:/usr/bin HOME=/root bash -ec "$2" 2>&1
"""


class Sandbox(ABC):
    """A node, with a repository in `share`, which it sees as /mnt."""

    kind: str

    def __init__(self, bed: Bed) -> None:
        self.top = scratch(bed)
        self.share = self.top / "share"
        for name in ("upper", "work", "root", "share"):
            (self.top / name).mkdir()
        if (probe := self.run("true")).returncode:
            raise Skip(f"cannot mount an overlay here: {probe.stderr.strip()}")

    def run(self, command: str) -> subprocess.CompletedProcess[str]:
        words = ["unshare", "--mount", "sh", "-ec", ENTER, "sh", str(self.top), command]
        return subprocess.run(words, text=True, capture_output=True, check=False)

    def sh(self, command: str) -> str:
        """Run commands that must succeed, and return all that they print."""
        done = self.run(command)
        assert done.returncode == 0, f"{command}:\n{done.stdout[-4000:]}{done.stderr}"
        return done.stdout.strip()

    @abstractmethod
    def publish(self, name: str, version: str, files: Path, after: str, before: str = ":") -> None:
        """Add a package with the commands to run after it is installed and before it is removed."""

    @abstractmethod
    def install(self, *names: str) -> str:
        """Install, or move to, the latest version of each, or the one that `pin` gives."""

    @abstractmethod
    def upgrade(self) -> str: ...

    @abstractmethod
    def remove(self, *names: str) -> str: ...

    @abstractmethod
    def version(self, name: str) -> str: ...

    @abstractmethod
    def pin(self, name: str, version: str) -> str: ...


class Apt(Sandbox):
    kind = "deb"

    def publish(self, name: str, version: str, files: Path, after: str, before: str = ":") -> None:
        fields = f"Package: {name}\nVersion: {version}\nArchitecture: all\n"
        put(files / "DEBIAN/control", f"{fields}Maintainer: -\nDescription: -\n")
        for script, text in {"postinst": after, "prerm": before}.items():
            put(files / "DEBIAN" / script, f"#!/bin/sh\n{text}\n")
            (files / "DEBIAN" / script).chmod(0o755)
        host("dpkg-deb", "--build", files, self.share)

    def _apt(self, *words: str) -> str:
        said = self.sh(
            "rm -f /etc/apt/sources.list.d/*\n"
            "echo 'deb [trusted=yes] file:/mnt ./' >/etc/apt/sources.list\n"
            "cd /mnt; dpkg-scanpackages --multiversion . >Packages 2>/dev/null\n"
            "apt='apt-get -qq -o APT::Sandbox::User=root -o Dpkg::Use-Pty=0'; $apt update\n"
            "$apt -o Dpkg::Options::=--force-confold --no-install-recommends --allow-downgrades "
            + " ".join(words)
        )
        assert not self.sh("dpkg --audit")
        return said

    def install(self, *names: str) -> str:
        return self._apt("install", *names)

    def upgrade(self) -> str:
        return self._apt("upgrade")

    def remove(self, *names: str) -> str:
        return self._apt("remove", *names)

    def version(self, name: str) -> str:
        return self.sh(f"dpkg-query --show --showformat '${{Version}}' {name}")

    def pin(self, name: str, version: str) -> str:
        return f"{name}={version}"


class Rpm(Sandbox):
    """Its database starts with one package, which stands for those of the distribution."""

    kind = "rpm"
    tool: str

    def __init__(self, bed: Bed) -> None:
        if not shutil.which(self.tool) or not shutil.which("createrepo_c"):
            raise Skip(f"needs `scripts/buildroot install createrepo-c {self.tool}`")
        super().__init__(bed)
        names = [f"/{top}bin/{name}" for top in ("", "usr/") for name in PROGRAMS]
        names += ["bash", "binutils", "dkms = 3.2", "kmod", "make", "util-linux"]
        self._build(f"Name: base\nVersion: 1\nProvides: {' '.join(names)}", "%files")
        self.sh("rpm --install /mnt/base-*.rpm")

    def _build(self, head: str, body: str) -> None:
        spec = self.top / "package.spec"
        common = "Release: 1\nSummary: -\nLicense: -\nAutoReqProv: no\nBuildArch: noarch"
        put(spec, f"{head}\n{common}\n%description\n{body}\n")
        macros = (
            f"_topdir {self.top}/rpm",
            f"_rpmdir {self.share}",
            "_build_name_fmt %%{NAME}-%%{VERSION}.rpm",
            "__os_install_post %{nil}",
            "_binaries_in_noarch_packages_terminate_build 0",
        )
        host("rpmbuild", "-bb", *(f"--define={macro}" for macro in macros), spec)

    def publish(self, name: str, version: str, files: Path, after: str, before: str = ":") -> None:
        paths = [f"/{path.relative_to(files)}" for path in files.rglob("*") if path.is_file()]
        self._build(
            f"Name: {name}\nVersion: {version}",
            f"%install\ncp -a {files}/. %{{buildroot}}\n%posttrans\n{after}\n%preun\n{before}\n"
            + "\n".join(["%files", *paths]),
        )

    @abstractmethod
    def _manage(self, *words: str) -> str: ...

    def _transaction(self, *words: str) -> str:
        host("createrepo_c", "--quiet", self.share)
        said = self._manage(*words)
        assert "scriptlet failed" not in said, said
        return said

    def install(self, *names: str) -> str:
        return self._transaction("install", *names)

    def upgrade(self) -> str:
        return self._transaction("update")

    def remove(self, *names: str) -> str:
        return self._transaction("remove", *names)

    def version(self, name: str) -> str:
        return self.sh(f"rpm --query --queryformat '%{{EVR}}' {name}")


class Dnf(Rpm):
    tool = "dnf"

    def _manage(self, *words: str) -> str:
        options = "-y --releasever 1 --refresh --nogpgcheck --setopt install_weak_deps=0"
        return self.sh(f"dnf {options} --repofrompath site,/mnt {' '.join(words)}")

    def pin(self, name: str, version: str) -> str:
        return f"{name}-{version}"


class Zypper(Rpm):
    tool = "zypper"

    def _manage(self, *words: str) -> str:
        zypper = "zypper --non-interactive --no-gpg-checks"
        options = {"install": "--oldpackage --no-recommends", "update": "--no-recommends"}
        return self.sh(
            f"[ -e /etc/zypp/repos.d/site.repo ] || {zypper} addrepo dir:/mnt site\n"
            f"{zypper} refresh --force\n"
            f"{zypper} {words[0]} {options.get(words[0], '')} {' '.join(words[1:])}"
        )

    def pin(self, name: str, version: str) -> str:
        return f"{name}={version}"
