// SPDX-License-Identifier: GPL-2.0

//! One of the two nodes: what it has, and LNet on it with either driver.

use super::shell::{quote, Shell};
use anyhow::{ensure, Context, Result};
use indexmap::IndexMap;

#[derive(Clone, Copy, PartialEq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Driver {
    Rust,
    C,
}

const READY: &str = r#"
fail() { echo "$*"; exit 1; }
[ "$(id -u)" = 0 ] || fail "this needs root"
[ ! -d /sys/module/lnet ] || fail "LNet is loaded; stop it first (lustre_rmmod)"
for tool in lnetctl lctl lst; do
    command -v $tool >/dev/null || fail "$tool is not installed"
done
modinfo lnet_selftest >/dev/null 2>&1 || fail "lnet_selftest.ko is not installed"
[ -e "/sys/class/net/$interface/ifindex" ] || fail "there is no interface $interface"
"#;
const ADAPTERS: &str = r#"
for device in /sys/class/infiniband/*; do
    [ -d "$device" ] && cd "$device" || continue
    echo "${device##*/}" $(cat hca_type fw_ver ports/*/link_layer ports/*/rate 2>/dev/null)
done
"#;
const UNLOAD: &str = "
unload() { [ ! -d /sys/module/$1 ] || rmmod $1; }
unload lnet_selftest
[ ! -d /sys/module/lnet ] || lnetctl lnet unconfigure
unload ko2iblnd; unload lnet; unload libcfs
";

pub struct Node {
    pub name: String,
    /// Its NID, once LNet has been started.
    pub nid: String,
    shell: Shell,
    interface: String,
    rust_module: String,
    c_module: String,
}

impl Node {
    /// Makes sure that the node is idle and has what it takes, changing nothing.
    ///
    /// `rust` and `c` are modules to use in place of the installed ones.
    pub fn survey(
        name: &str,
        shell: Shell,
        interface: &str,
        rust: Option<&str>,
        c: Option<&str>,
    ) -> Result<Self> {
        let mut node = Self {
            name: name.into(),
            nid: String::new(),
            shell,
            interface: interface.into(),
            rust_module: String::new(),
            c_module: String::new(),
        };
        node.sh(&format!("interface={}{READY}", quote(interface)?))?;
        node.rust_module = node.find(Driver::Rust, rust)?;
        node.c_module = node.find(Driver::C, c)?;
        Ok(node)
    }

    pub fn sh(&mut self, script: &str) -> Result<String> {
        self.shell.run(script).context(self.name.clone())
    }

    /// Runs a script on both nodes at the same time.
    pub fn sh_with(&mut self, other: &mut Self, script: &str) -> Result<[String; 2]> {
        self.shell.start(script).context(self.name.clone())?;
        let (theirs, ours) = (other.sh(script), self.shell.finish());
        Ok([ours.context(self.name.clone())?, theirs?])
    }

    fn driver_in(&mut self, module: &str) -> Result<Driver> {
        let said = self.sh(&format!("modinfo -F implementation -- {}", quote(module)?))?;
        Ok(match &*said {
            "rust" => Driver::Rust,
            _ => Driver::C,
        })
    }

    fn find(&mut self, driver: Driver, given: Option<&str>) -> Result<String> {
        if let Some(module) = given {
            let fits = self.driver_in(module)? == driver;
            ensure!(fits, "{}: {module} is not the {driver} driver", self.name);
            return Ok(module.into());
        }
        let list = "find /lib/modules/$(uname -r)/ -name 'ko2iblnd*.ko*' ! -type d | sort -r";
        let installed = self.sh(list)?;
        // A link whose package has gone is no module.
        let mut found =
            (installed.lines()).filter(|it| self.driver_in(it).is_ok_and(|it| it == driver));
        found.next().map(String::from).with_context(|| {
            let name = &self.name;
            format!("{name}: the {driver} driver is not installed; name its file with --{driver}")
        })
    }

    /// What a reader of the report needs to know of the node.
    pub fn facts(&mut self) -> Result<IndexMap<&'static str, String>> {
        let interface = quote(&self.interface)?;
        let link = format!("echo {interface} MTU $(cat /sys/class/net/{interface}/mtu)");
        let commit = format!("modinfo -F driver_commit -- {}", quote(&self.rust_module)?);
        let mut facts = IndexMap::new();
        for (name, script) in [
            ("system", r#". /etc/os-release; echo "$PRETTY_NAME""#),
            ("kernel", "uname -r -m"),
            ("cpus", "grep -c '^cpu[0-9]' /proc/stat"),
            ("lustre", "lctl --version"),
            ("lnet", "modinfo -F version lnet"),
            ("ib_core", "modinfo -F filename ib_core"),
            ("adapters", ADAPTERS),
            ("interface", &link),
            ("commit", &commit),
        ] {
            let said = self.sh(script).unwrap_or_else(|_| "unknown".into());
            facts.insert(name, said.replace('\n', "; "));
        }
        facts.insert("rust", self.rust_module.clone());
        facts.insert("c", self.c_module.clone());
        Ok(facts)
    }

    /// Brings LNet up on one driver, leaving the site's networks and options aside.
    pub fn start(&mut self, driver: Driver, net: &str, options: &str) -> Result<()> {
        let module = quote(match driver {
            Driver::Rust => &self.rust_module,
            Driver::C => &self.c_module,
        })?;
        let options = shlex::try_join(options.split_whitespace())?;
        let (net, interface) = (quote(net)?, quote(&self.interface)?);
        self.sh(&format!(
            "modprobe -a $(modinfo -F depends -- {module} | tr , ' ')
             insmod {module} {options}
             lnetctl lnet configure
             lnetctl net add --net {net} --if {interface}
             echo 0 >/sys/module/libcfs/parameters/libcfs_debug
             modprobe lnet_selftest"
        ))?;
        let nids = self.sh("lctl list_nids")?;
        let nid = nids.lines().rfind(|nid| nid.contains("@o2ib"));
        self.nid = (nid.with_context(|| format!("{} has no o2ib NID", self.name))?).into();

        // Only the Rust driver has this parameter.
        let parameters = self.sh("ls /sys/module/ko2iblnd/parameters")?;
        let fits = parameters.contains("persistent_peers") == (driver == Driver::Rust);
        ensure!(
            fits,
            "{}: the loaded driver is not the {driver} one",
            self.name
        );
        Ok(())
    }

    pub fn stop(&mut self) -> Result<()> {
        self.sh(UNLOAD).map(drop)
    }
}
