#![allow(unsafe_code)]

use std::ffi::CStr;
use std::ptr;

use cudarc::driver::sys::{CUdevice, CUdevice_attribute, CUuuid};
use mps_shim_protocol::Gpu;

use crate::{Context, ContextHandle, Driver, Result};

#[derive(Clone, Copy)]
pub struct Device {
    driver: Driver,
    handle: CUdevice,
}

impl Driver {
    pub fn devices(self) -> Result<Vec<Device>> {
        let mut count = 0;
        // SAFETY: the pointer is to a live local.
        unsafe { self.0.cuDeviceGetCount(&mut count) }?;
        (0..count).map(|ordinal| Device::at(self, ordinal)).collect()
    }
}

impl Device {
    fn at(driver: Driver, ordinal: i32) -> Result<Self> {
        let mut handle = 0;
        // SAFETY: the pointer is to a live local.
        unsafe { driver.0.cuDeviceGet(&mut handle, ordinal) }.map(|()| Self { driver, handle })
    }

    pub fn name(self) -> Result<String> {
        let mut name = [0u8; 256];
        // SAFETY: the buffer is longer than the length given, so it stays terminated.
        unsafe { self.driver.0.cuDeviceGetName(name.as_mut_ptr().cast(), 255, self.handle) }?;
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
    }

    pub fn uuid(self) -> Result<Gpu> {
        let mut uuid = CUuuid { bytes: [0; 16] };
        // SAFETY: the pointer is to a live local.
        unsafe { self.driver.0.cuDeviceGetUuid(&mut uuid, self.handle) }?;
        let mut text = String::from("GPU");
        for (index, byte) in uuid.bytes.iter().enumerate() {
            let dash = if [0, 4, 6, 8, 10].contains(&index) { "-" } else { "" };
            text += &format!("{dash}{byte:02x}");
        }
        Ok(Gpu(text))
    }

    /// Drivers before CUDA 12.3 do not know this attribute, and give an error.
    pub fn is_under_mps(self) -> Result<bool> {
        self.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MPS_ENABLED).map(|value| value != 0)
    }

    /// How many multiprocessors this process may use, after any thread percentage.
    pub fn multiprocessors(self) -> Result<i32> {
        self.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
    }

    fn attribute(self, attribute: CUdevice_attribute) -> Result<i32> {
        let mut value = 0;
        // SAFETY: the pointer is to a live local.
        unsafe { self.driver.0.cuDeviceGetAttribute(&mut value, attribute, self.handle) }?;
        Ok(value)
    }

    /// The primary context, created if need be.
    pub fn open_context(self) -> Result<Context> {
        let mut context = ptr::null_mut();
        // SAFETY: the pointer is to a live local.
        unsafe { self.driver.0.cuDevicePrimaryCtxRetain(&mut context, self.handle) }?;
        Ok(Context {
            driver: self.driver,
            handle: ContextHandle(context),
            retained: Some(self.handle),
        })
    }

    /// The primary context, only if the process has one already.
    pub fn existing_context(self) -> Result<Option<Context>> {
        let (mut flags, mut active) = (0, 0);
        // SAFETY: the pointers are to live locals.
        unsafe { self.driver.0.cuDevicePrimaryCtxGetState(self.handle, &mut flags, &mut active) }?;
        (active != 0).then(|| self.open_context()).transpose()
    }
}
