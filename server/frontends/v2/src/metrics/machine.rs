//! Triton's metrics of the whole machine's CPU and memory, which are read from `/proc`.

use std::mem;

use parking_lot::Mutex;
use procfs_core::{CpuTime, ExplicitSystemInfo, FromReadSI, KernelStats};

use super::text_format::MetricsPage;
use despina_base::memory::meminfo_bytes;

/// The parser of `/proc/stat` asks for this, but only ratios of its ticks are used here.
const SYSTEM_INFO: ExplicitSystemInfo = ExplicitSystemInfo {
    ticks_per_second: 100,
    boot_time_secs: 0,
    page_size: 0,
    is_little_endian: cfg!(target_endian = "little"),
};

/// Reports the machine's figures at each scrape. A figure that the system lacks is left out.
pub struct MachineMetrics {
    ticks_at_last_scrape: Mutex<CpuTicks>,
}

/// The time that all cores together have spent since the machine started.
#[derive(Clone, Copy, Default)]
struct CpuTicks {
    busy: u64,
    total: u64,
}

struct MemoryUsage {
    total_bytes: u64,
    used_bytes: u64,
}

impl MachineMetrics {
    pub fn new() -> Self {
        Self { ticks_at_last_scrape: Mutex::new(CpuTicks::read().unwrap_or_default()) }
    }

    pub fn write(&self, page: &mut MetricsPage) {
        if let Some(now) = CpuTicks::read() {
            let earlier = mem::replace(&mut *self.ticks_at_last_scrape.lock(), now);
            let busy = now.busy.saturating_sub(earlier.busy);
            let total = now.total.saturating_sub(earlier.total).max(1);
            let help = "The machine's busy share since the last scrape";
            page.gauge("nv_cpu_utilization", help, busy as f64 / total as f64);
        }
        if let Some(MemoryUsage { total_bytes, used_bytes }) = MemoryUsage::read() {
            page.gauge("nv_cpu_memory_total_bytes", "The machine's memory", total_bytes);
            page.gauge("nv_cpu_memory_used_bytes", "The machine's memory in use", used_bytes);
        }
    }
}

impl CpuTicks {
    fn read() -> Option<Self> {
        let CpuTime { user, nice, system, idle, iowait, irq, softirq, steal, .. } =
            KernelStats::from_file("/proc/stat", &SYSTEM_INFO).ok()?.total;
        let other: u64 = [irq, softirq, steal].into_iter().flatten().sum();
        let busy = user + nice + system + other;
        Some(Self { busy, total: busy + idle + iowait.unwrap_or(0) })
    }
}

impl MemoryUsage {
    fn read() -> Option<Self> {
        let total_bytes = meminfo_bytes("MemTotal")?;
        let used_bytes = total_bytes.saturating_sub(meminfo_bytes("MemAvailable")?);
        Some(Self { total_bytes, used_bytes })
    }
}
