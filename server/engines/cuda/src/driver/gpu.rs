//! Opens a GPU, and checks that it and its driver can run our kernels.

use std::{ffi::CStr, fmt, sync::Arc};

use despina_tensor::{
    Device, Error, Result, cuda_call, cuda_driver::sys::CUdevice_attribute as Attribute,
};

/// CUDA 12.0 came with driver 525, and is the first that takes our PTX.
const MIN_DRIVER_VERSION: i32 = 12_000;
/// Ampere is the first architecture with `cp.async` and with our shape of `mma`.
const MIN_MAJOR_VERSION: usize = 8;

/// A GPU that can run our kernels.
#[derive(Clone)]
pub struct Gpu {
    device: Device,
    name: Arc<str>,
    /// The major and the minor version of the GPU's compute capability.
    capability: (usize, usize),
    pub(crate) multiprocessors: usize,
    /// The most shared memory that a block can have.
    pub(crate) shared_bytes: usize,
}

/// The state of a GPU's memory, over all processes.
#[derive(Clone, Copy, Debug)]
pub struct GpuMemory {
    pub free_bytes: usize,
    pub total_bytes: usize,
}

impl Gpu {
    /// Returns the number of GPUs that this process sees, whether or not they can be opened.
    pub fn count() -> Result<u32> {
        Device::count()
    }

    /// Opens the GPU with this number, or says why our kernels cannot run on it.
    pub fn open(ordinal: u32) -> Result<Self> {
        check_driver()?;
        // The GPU gets a context only once it is known to be of use, since that takes its memory.
        let handle = Device::handle_of(ordinal.into())?;
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: the driver only writes `value`.
            unsafe { cuda_call!(cuDeviceGetAttribute(&mut value, attribute, handle)) }
                .map(|()| value.unsigned_abs() as usize)
        };
        let mut name = [0u8; 256];
        // SAFETY: the driver writes at most 255 bytes, so the last stays zero.
        unsafe { cuda_call!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, handle)) }?;
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy();
        let major = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        if major < MIN_MAJOR_VERSION {
            return Err(Error::unsupported(format!(
                "GPU {ordinal} ({name}) is too old: it has compute capability {major}.{minor}, and \
                 the CUDA engine needs {MIN_MAJOR_VERSION}.0 (Ampere) or later"
            )));
        }
        Ok(Self {
            name: name.into(),
            capability: (major, minor),
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?.max(1),
            shared_bytes: attribute(
                Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
            )?,
            device: Device::open(ordinal.into())?,
        })
    }

    pub fn device(&self) -> Device {
        self.device
    }

    pub fn ordinal(&self) -> u32 {
        self.device.ordinal()
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the name of the architecture, such as `sm_90`. GPUs that share it give the same bits.
    pub fn architecture(&self) -> String {
        format!("sm_{}{}", self.capability.0, self.capability.1)
    }

    pub fn memory(&self) -> Result<GpuMemory> {
        let mut free_bytes = 0;
        let mut total_bytes = 0;
        // SAFETY: the driver only writes the two sizes.
        let measure = || unsafe { cuda_call!(cuMemGetInfo_v2(&mut free_bytes, &mut total_bytes)) };
        self.device.enter(measure)?;
        Ok(GpuMemory { free_bytes, total_bytes })
    }

    /// Turns an error of the driver in mid-run into the failure of an engine on this GPU.
    pub(crate) fn failed(&self, error: Error) -> Error {
        Error::internal(format!("{self} has failed: {error}"))
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GPU {} ({})", self.ordinal(), self.name)
    }
}

fn check_driver() -> Result<()> {
    // This loads the driver.
    Device::count()?;
    let mut version = 0;
    // SAFETY: the driver only writes `version`.
    unsafe { cuda_call!(cuDriverGetVersion(&mut version)) }?;
    if version >= MIN_DRIVER_VERSION {
        return Ok(());
    }
    let finding = format!(
        "the CUDA driver is too old: it is for CUDA {}.{}",
        version / 1000,
        version % 1000 / 10
    );
    Err(Error::unsupported(finding).with_advice("install driver 525 or later, for CUDA 12.0"))
}
