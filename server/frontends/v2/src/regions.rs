//! Registers and unregisters clients' shared-memory regions, of system and of CUDA memory.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use despina_tensor::{Error, Quoted, Region, Regions, Result};
use despina_web::{Peer, offload::blocking};
use parking_lot::Mutex;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use tokio::net::unix::pipe::Receiver;

use crate::{Principal, Server};

/// How long an unregister call waits for the requests that still use the region.
const LEASE_TIMEOUT: Duration = Duration::from_secs(30);

/// The client processes that have exported CUDA regions, by process id, with those regions. A
/// process's regions are unregistered when it exits. The server's mapping would otherwise keep a
/// dead client's memory on the GPU, and the region's name taken.
#[derive(Default)]
pub struct Exporters(Mutex<HashMap<u32, Vec<Weak<Region>>>>);

/// A caller's regions, or `None` if it may not use shared memory.
pub type ReachableRegions<'a> = Option<Regions<'a>>;

/// The two kinds of shared memory. They have separate endpoints, but share their names.
#[derive(Clone, Copy, PartialEq)]
pub enum RegionKind {
    System,
    Cuda,
}

impl RegionKind {
    fn of(region: &Region) -> Self {
        if region.device().is_some() { Self::Cuda } else { Self::System }
    }
}

/// Returns a caller's regions, or the error for a caller that may not use shared memory.
pub fn allowed(regions: ReachableRegions<'_>) -> Result<Regions<'_>> {
    regions.ok_or_else(|| {
        Error::unsupported(
            "shared memory is switched off for this caller, as it is by default for all but loopback; start the server with --allow-client-shm=true",
        )
    })
}

impl Server {
    pub(crate) fn reachable_regions(&self, principal: Principal) -> ReachableRegions<'_> {
        principal.may_share_memory.then(|| self.regions.of(principal.tenant.id()))
    }

    pub(crate) fn regions(&self, principal: Principal) -> Result<Regions<'_>> {
        allowed(self.reachable_regions(principal))
    }

    /// Returns the caller's region of that name and kind. An empty name means every region of the
    /// kind.
    pub(crate) fn find_regions(
        &self,
        principal: Principal,
        name: &str,
        kind: RegionKind,
    ) -> Result<Vec<Arc<Region>>> {
        let mut found = match name {
            "" => {
                self.reachable_regions(principal).map(|regions| regions.all()).unwrap_or_default()
            }
            _ => vec![self.regions(principal)?.get(name)?],
        };
        found.retain(|region| RegionKind::of(region) == kind);
        if found.is_empty() && !name.is_empty() {
            let name = Quoted(name);
            let other_kind = match kind {
                RegionKind::System => "CUDA",
                RegionKind::Cuda => "system",
            };
            return Err(Error::not_found(format!(
                "region {name} is registered, but as {other_kind} shared memory"
            )));
        }
        Ok(found)
    }

    /// Registers a CUDA region from its IPC handle, and watches the client's process if that is
    /// known.
    pub(crate) async fn register_cuda(
        self: &Arc<Self>,
        peer: &Arc<Peer>,
        principal: Principal,
        name: String,
        handle: Vec<u8>,
        device_id: i64,
        byte_size: u64,
    ) -> Result<()> {
        let server = Arc::clone(self);
        let peer = Arc::clone(peer);
        // All of the work is one blocking task, so that it finishes even if the client dies
        // meanwhile.
        blocking(move || {
            let regions = server.regions(principal)?;
            let exporter = peer.cuda_process();
            let region = regions.register_cuda(&name, &handle, device_id, byte_size)?;
            if let Some(pid) = exporter {
                server.watch_exporter(pid, region.clone());
            }
            Ok(())
        })
        .await
    }

    /// Unregisters a region. An empty name means every region of the kind, and it is no error if
    /// none matches. Success means that the memory will not be touched again, so the client may
    /// reuse or free it.
    pub(crate) async fn unregister(
        &self,
        principal: Principal,
        name: &str,
        kind: RegionKind,
    ) -> Result<()> {
        let is_chosen = |region: &Arc<Region>| {
            RegionKind::of(region) == kind && (name.is_empty() || region.name() == name)
        };
        let Some(regions) =
            self.reachable_regions(principal).map(|regions| regions.unregister(is_chosen))
        else {
            return Ok(());
        };
        let began = Instant::now();
        while regions.is_leased() {
            if began.elapsed() > LEASE_TIMEOUT {
                return Err(Error::unavailable(format!(
                    "the region is unregistered, but a request still uses it after {LEASE_TIMEOUT:?}; do not reuse its memory until that has ended"
                )));
            }
            tokio::time::sleep(began.elapsed() / 10).await;
        }
        // Closing a handle can wait for the GPU.
        if kind == RegionKind::Cuda {
            blocking(move || {
                drop(regions);
                Ok(())
            })
            .await
        } else {
            Ok(())
        }
    }

    /// Arranges that `region` is unregistered when the process `pid` exits. One task waits for each
    /// process.
    fn watch_exporter(self: &Arc<Self>, pid: u32, region: Weak<Region>) {
        let mut exporters = self.exporters.0.lock();
        if let Some(regions) = exporters.get_mut(&pid) {
            regions.retain(|region| region.strong_count() > 0);
            regions.push(region);
            return;
        }
        let process =
            match Pid::from_raw(pid as i32).map(|pid| pidfd_open(pid, PidfdFlags::NONBLOCK)) {
                Some(Ok(process)) => Some(process),
                // The process has exited already.
                Some(Err(rustix::io::Errno::SRCH)) => None,
                _ => return,
            };
        exporters.insert(pid, vec![region]);
        let server = Arc::clone(self);
        tokio::spawn(async move {
            // A pidfd becomes readable when its process exits. Nothing is read from it.
            let has_exited = match process.map(Receiver::from_owned_fd_unchecked) {
                Some(Ok(process)) => process.readable().await.is_ok(),
                Some(Err(_)) => false,
                None => true,
            };
            let orphans =
                server.exporters.0.lock().remove(&pid).filter(|_| has_exited).unwrap_or_default();
            let is_orphan = move |_: &_, region: &Arc<Region>| {
                let is_orphan =
                    orphans.iter().any(|orphan| std::ptr::eq(orphan.as_ptr(), &**region));
                if is_orphan {
                    tracing::info!(
                        "unregistering CUDA region {}, because process {pid} has exited",
                        Quoted(region.name())
                    );
                }
                is_orphan
            };
            blocking(move || {
                drop(server.regions.unregister(is_orphan));
                Ok(())
            })
            .await
        });
    }
}
