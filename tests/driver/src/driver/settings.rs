//! How a test shapes the stand-in: with variables, which `cuInit` reads, and with files in the folder
//! that `STAND_IN_CUDA` names, which act while they exist. `tests/driver/README.md` lists both.

use std::{env, fmt::Display, fs, io::Write, path::PathBuf, process, str::FromStr};

use super::Result;
use crate::{
    ptx::{RaceChecks, WrongArithmetic},
    status::Status,
};

pub struct Settings {
    /// All processes with the same folder see the same GPUs.
    pub folder: PathBuf,
    pub devices: Vec<Device>,
    /// The devices that `CUDA_VISIBLE_DEVICES` leaves, in its order.
    pub visible: Vec<usize>,
    pub driver_version: u32,
    pub has_peer_access: bool,
    pub race_checks: RaceChecks,
    pub wrong_arithmetic: Option<WrongArithmetic>,
    log: Option<fs::File>,
}

pub struct Device {
    /// The compute capability times ten.
    pub capability: u32,
    /// The most shared memory that a block may opt in to.
    pub shared_bytes: usize,
    pub multiprocessors: u32,
    pub memory_bytes: usize,
}

impl Settings {
    pub fn from_environment() -> Result<Self> {
        let folder = PathBuf::from(env::var_os("STAND_IN_CUDA").ok_or(Status::NoDevice)?);
        let devices: Vec<_> =
            (0..variable("DEVICES", 0, 2)?).map(Device::from_environment).collect::<Result<_>>()?;
        let visible = match env::var("CUDA_VISIBLE_DEVICES") {
            // The list ends at its first entry that is no device.
            Ok(list) => list
                .split(',')
                .map_while(|entry| {
                    entry.trim().parse().ok().filter(|&number| number < devices.len())
                })
                .collect(),
            Err(_) => Vec::from_iter(0..devices.len()),
        };
        if visible.is_empty() {
            return Err(Status::NoDevice);
        }
        let wrong_arithmetic = match variable("WRONG", 0, String::new())?.as_str() {
            "" => None,
            "sums" => Some(WrongArithmetic::Sums),
            "invariance" => Some(WrongArithmetic::Invariance),
            other => {
                return Err(
                    Status::InvalidValue.because(format!("STAND_IN_WRONG cannot be {other}"))
                );
            }
        };
        let open_log = || fs::File::create(folder.join(format!("log-{}", process::id()))).ok();
        Ok(Self {
            devices,
            visible,
            driver_version: driver_version()?,
            has_peer_access: variable("PEER_ACCESS", 0, 0)? == 1,
            race_checks: RaceChecks {
                blocks: variable("RACE_BLOCKS", 0, 2)?,
                covers_global_memory: variable("GLOBAL_RACES", 0, 0)? == 1,
            },
            wrong_arithmetic,
            log: (variable("LOG", 0, 0)? == 1).then(open_log).flatten(),
            folder,
        })
    }

    /// Returns the text of the file `name`, or else of `name-PID`, which is for this process alone.
    pub fn switch(&self, name: &str) -> Option<String> {
        let read = |name: &str| fs::read_to_string(self.folder.join(name)).ok();
        read(name).or_else(|| read(&format!("{name}-{}", process::id())))
    }

    /// Leaves an empty file from which a test can tell that this process has done something.
    pub fn leave_mark(&self, name: &str) {
        let _ = fs::write(self.folder.join(format!("{name}-{}-0", process::id())), "");
    }

    /// Adds an amount to a counter of the log.
    pub fn count(&self, counter: impl Display, amount: usize) {
        if let Some(mut log) = self.log.as_ref() {
            let _ = log.write_all(format!("{counter} {amount}\n").as_bytes());
        }
    }
}

impl Device {
    fn from_environment(number: usize) -> Result<Self> {
        let capability = (variable("COMPUTE_CAPABILITY", number, 9.0f32)? * 10.0).round() as u32;
        let shared_kilobytes = match capability {
            ..80 => 64,
            80 | 87 => 163,
            90..110 => 227,
            _ => 99,
        };
        Ok(Self {
            capability,
            shared_bytes: variable("SHARED_BYTES", number, shared_kilobytes << 10)?,
            multiprocessors: variable("SM_COUNT", number, 4)?,
            memory_bytes: variable("MEMORY_BYTES", number, 1 << 30)?,
        })
    }
}

/// Returns the CUDA version that the driver supports, such as 12000.
pub fn driver_version() -> Result<u32> {
    variable("DRIVER_VERSION", 0, 12000)
}

/// Reads `STAND_IN_{name}`. It may list a value for each device, and the last serves for the rest.
fn variable<T: FromStr>(name: &str, device: usize, default: T) -> Result<T> {
    let Ok(list) = env::var(format!("STAND_IN_{name}")) else { return Ok(default) };
    let value = list.split(',').take(device + 1).last().and_then(|text| text.parse().ok());
    value.ok_or_else(|| Status::InvalidValue.because(format!("STAND_IN_{name} cannot be {list}")))
}
