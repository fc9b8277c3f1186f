// SPDX-License-Identifier: GPL-2.0

//! The driver that is loaded, and the files from which either driver can be loaded.
//!
//! Files are tried in the order of `scripts/load-module`, and must pass its checks.

use super::host::{Command, Host};
use anyhow::{anyhow, ensure, Context, Result};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

/// Lustre 2.16 has a second name for its driver.
const NAMES: [&str; 2] = ["ko2iblnd", "in_kernel_ko2iblnd"];
/// The directory of the Rust driver in `/lib/modules/<release>`.
const OWN: &str = "ko2iblnd-rust";

pub type Parameters = BTreeMap<String, String>;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, clap::ValueEnum, strum::Display)]
#[serde(rename_all = "lowercase")]
pub enum Driver {
    Rust,
    C,
}

pub struct Loaded {
    pub name: &'static str,
    pub driver: Driver,
    pub parameters: Parameters,
}

impl Loaded {
    pub fn read(host: &Host) -> Result<Option<Self>> {
        let directory = |name| format!("sys/module/{name}/parameters");
        let Some(name) = (NAMES.into_iter()).find(|name| host.path(&directory(*name)).is_dir())
        else {
            return Ok(None);
        };
        let mut parameters = Parameters::new();
        for entry in fs::read_dir(host.path(&directory(name)))? {
            let entry = entry?;
            let value = fs::read_to_string(entry.path())
                .with_context(|| format!("cannot read {}", entry.path().display()))?;
            let key = entry.file_name().to_string_lossy().into_owned();
            parameters.insert(key, value.trim_end_matches('\n').into());
        }
        // Only the Rust driver has this parameter.
        let is_rust = parameters.contains_key("persistent_peers");
        Ok(Some(Self {
            name,
            driver: if is_rust { Driver::Rust } else { Driver::C },
            parameters,
        }))
    }
}

/// A module's file, and what `modinfo` says of it.
pub struct Module {
    pub path: PathBuf,
    fields: Vec<(String, String)>,
}

impl Module {
    fn read(host: &Host, path: &Path) -> Result<Self> {
        let said = host.run(&Command::new("modinfo --").arg(path.display()))?;
        let fields = said.lines().filter_map(|line| line.split_once(':'));
        Ok(Self {
            path: path.into(),
            fields: fields.map(|(k, v)| (k.into(), v.trim().into())).collect(),
        })
    }

    fn fields<'a>(&'a self, key: &'a str) -> impl Iterator<Item = &'a str> {
        let found = self.fields.iter().filter(move |(name, _)| name == key);
        found.map(|(_, value)| value.as_str())
    }

    fn field<'a>(&'a self, key: &'a str) -> &'a str {
        self.fields(key).next().unwrap_or_default()
    }

    fn driver(&self) -> Driver {
        match self.field("implementation") {
            "rust" => Driver::Rust,
            _ => Driver::C,
        }
    }

    pub fn has_parameter(&self, name: &str) -> bool {
        (self.fields("parm")).any(|text| text.split(':').next() == Some(name))
    }

    /// The modules that it needs and that are not loaded.
    pub fn missing_dependencies(&self, host: &Host) -> Vec<String> {
        let is_loaded = |name: &str| {
            host.path("sys/module")
                .join(name.replace('-', "_"))
                .is_dir()
        };
        let names = self.field("depends").split_terminator(',');
        names
            .filter(|it| !is_loaded(it))
            .map(String::from)
            .collect()
    }

    /// Finds a build of `driver` that fits this node, or checks the one that is `given`.
    pub fn find(host: &Host, driver: Driver, given: Option<&Path>, now: &Loaded) -> Result<Self> {
        let check = |module: Self| {
            let fits = module.fits(host, now, given.is_none());
            fits.with_context(|| format!("{} does not fit", module.path.display()))?;
            Ok(module)
        };
        if let Some(path) = given {
            let module = Self::read(host, &std::path::absolute(path)?)?;
            let is_it = NAMES.contains(&module.field("name")) && module.driver() == driver;
            ensure!(is_it, "{} is not the {driver} driver", path.display());
            return check(module);
        }
        let mut first_misfit = None;
        // A link whose package has gone is no module.
        let installed = installed(host);
        let modules = installed.iter().flat_map(|path| Self::read(host, path));
        for module in modules.filter(|module| module.driver() == driver) {
            match check(module) {
                Ok(module) => return Ok(module),
                Err(misfit) => first_misfit = first_misfit.or(Some(misfit)),
            }
        }
        let option = driver.to_string().to_lowercase();
        Err(first_misfit.unwrap_or_else(|| {
            anyhow!("the {driver} driver is not installed; name its file with --{option}")
        }))
    }

    fn fits(&self, host: &Host, now: &Loaded, is_installed: bool) -> Result<()> {
        let (release, vermagic) = (release(host), self.field("vermagic"));
        let built_for = vermagic.split(' ').next().unwrap_or_default();
        ensure!(
            built_for == release || vermagic.contains("modversions"),
            "it was built for Linux {built_for}"
        );
        match self.driver() {
            Driver::Rust => self.fits_lnet_and_rdma(host)?,
            // The C driver does not say for which LNet it is, but is installed together with it.
            Driver::C if is_installed => ensure!(
                Self::read(host, Path::new("lnet")).map_or(true, |lnet| {
                    lnet.field("srcversion") == host.value("sys/module/lnet/srcversion")
                }),
                "Lustre has been updated since LNet was loaded"
            ),
            Driver::C => (),
        }
        // The kernel checks a module's format, vermagic and signature before it notices that the
        // name is taken. Under another name the module would load, and LNet would panic.
        if self.field("name") == now.name {
            match host.run(&Command::new("insmod").arg(self.path.display())) {
                Err(error) if !format!("{error:#}").contains("File exists") => {
                    return Err(anyhow!("the kernel refuses it: {}", error.root_cause()));
                }
                _ => (),
            }
        }
        Ok(())
    }

    fn fits_lnet_and_rdma(&self, host: &Host) -> Result<()> {
        ensure!(
            self.field("lnet_core") == "lustre",
            "it holds the stand-in core, a test fixture"
        );
        let loaded = |name: &str| host.value(&format!("sys/module/{name}"));
        ensure!(
            self.field("lnet_version") == loaded("lnet/version")
                && self.field("lnet_srcversion") == loaded("lnet/srcversion"),
            "it was built for another LNet, that of Lustre {}",
            self.field("lustre_version")
        );
        // A build host that has only the vendor's headers records no srcversion.
        let fits = match self.field("rdma_stack").strip_prefix("vendor") {
            Some(wanted) if loaded("ib_core/taint").contains('O') => {
                wanted.is_empty() || wanted == loaded("ib_core/srcversion")
            }
            Some(_) => false,
            None => !loaded("ib_core/taint").contains('O'),
        };
        ensure!(fits, "it was built for another RDMA stack");
        Ok(())
    }

    /// Compares the versions of the symbols that both modules use. The kernel does so only once the
    /// running driver has gone.
    pub fn agrees_with(&self, host: &Host, running: &Self) -> Result<()> {
        let versions = |module: &Self| -> BTreeMap<String, String> {
            let dump = Command::new("modprobe --dump-modversions").arg(module.path.display());
            // It fails for a kernel without symbol versions.
            let dump = host.run(&dump).unwrap_or_default();
            let pairs = dump.lines().filter_map(|line| line.split_once('\t'));
            pairs.map(|(sum, name)| (name.into(), sum.into())).collect()
        };
        let theirs = versions(running);
        for (symbol, sum) in versions(self) {
            ensure!(
                theirs.get(&symbol).is_none_or(|other| *other == sum),
                "{} and {} disagree about the version of {symbol}, so one of them cannot load",
                self.path.display(),
                running.path.display()
            );
        }
        Ok(())
    }
}

fn release(host: &Host) -> String {
    host.value("proc/sys/kernel/osrelease")
}

/// The files that may be either driver, best first.
fn installed(host: &Host) -> Vec<PathBuf> {
    let (kernels, mut paths) = (host.path("lib/modules"), Vec::new());
    let running = kernels.join(release(host));
    collect(&running.join(OWN), &mut paths);
    let mut packaged = entries(&kernels);
    packaged.sort_by_cached_key(|kernel| {
        let name = kernel.to_string_lossy();
        let numbers = name.split(|it: char| !it.is_ascii_digit());
        std::cmp::Reverse(numbers.flat_map(str::parse).collect::<Vec<u64>>())
    });
    let package = |kernel: &PathBuf| kernel.join(format!("{OWN}/{OWN}-packaged.ko"));
    paths.extend(packaged.iter().map(package).filter(|it| it.exists()));
    if let Ok(lnet) = host.run(&Command::new("modinfo -n lnet")) {
        collect(
            Path::new(lnet.trim_end()).parent().unwrap_or(&running),
            &mut paths,
        );
    }
    collect(&running, &mut paths);
    indexmap::IndexSet::<PathBuf>::from_iter(paths)
        .into_iter()
        .collect()
}

fn entries(directory: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// Adds each `ko2iblnd.ko*` below `directory`, which has links to whole source trees.
fn collect(directory: &Path, paths: &mut Vec<PathBuf>) {
    for path in entries(directory) {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if name.starts_with("ko2iblnd.ko") {
            paths.push(path);
        } else if !name.contains(".ko") && !path.is_symlink() {
            collect(&path, paths);
        }
    }
}
