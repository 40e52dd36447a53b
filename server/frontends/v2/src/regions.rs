//! Registering and unregistering regions, of system and of CUDA memory.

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

const LEASE_PATIENCE: Duration = Duration::from_secs(30);

/// The processes whose CUDA regions go when they do. Our mapping would otherwise keep a dead
/// client's memory on the GPU, and its name taken.
#[derive(Default)]
pub struct Exporters(Mutex<HashMap<u32, Vec<Weak<Region>>>>);

/// A caller's regions, or `None` if it may not use shared memory.
pub type Reachable<'a> = Option<Regions<'a>>;

pub fn allowed(regions: Reachable<'_>) -> Result<Regions<'_>> {
    regions.ok_or_else(|| {
        Error::unsupported(
            "shared memory is switched off for this caller, as it is by default for all but loopback; start the server with --allow-client-shm=true",
        )
    })
}

impl Server {
    pub(crate) fn reachable(&self, principal: Principal) -> Reachable<'_> {
        principal.may_share_memory.then(|| self.regions.of(principal.tenant.id()))
    }

    pub(crate) fn regions(&self, principal: Principal) -> Result<Regions<'_>> {
        allowed(self.reachable(principal))
    }

    /// An empty name means every region of the kind.
    pub(crate) fn find_regions(
        &self,
        principal: Principal,
        name: &str,
        cuda: bool,
    ) -> Result<Vec<Arc<Region>>> {
        let mut found = match name {
            "" => self.reachable(principal).map(|regions| regions.all()).unwrap_or_default(),
            _ => vec![self.regions(principal)?.get(name)?],
        };
        found.retain(|region| region.device().is_some() == cuda);
        if found.is_empty() && !name.is_empty() {
            let (name, kind) = (Quoted(name), if cuda { "system" } else { "CUDA" });
            return Err(Error::not_found(format!(
                "region {name} is registered, but as {kind} shared memory"
            )));
        }
        Ok(found)
    }

    pub(crate) async fn register_cuda(
        self: &Arc<Self>,
        peer: &Arc<Peer>,
        principal: Principal,
        name: String,
        handle: Vec<u8>,
        (device_id, byte_size): (i64, u64),
    ) -> Result<()> {
        let (server, peer) = (Arc::clone(self), Arc::clone(peer));
        // All of it, so that it is finished even if the client dies meanwhile.
        blocking(move || {
            let (regions, exporter) = (server.regions(principal)?, peer.cuda_process());
            let region = regions.register_cuda(&name, &handle, device_id, byte_size)?;
            exporter.into_iter().for_each(|pid| server.watch(pid, region.clone()));
            Ok(())
        })
        .await
    }

    /// An empty name means every region of the kind. It is no error if there is none. Success
    /// means that the memory will not be touched again, so the client may reuse or free it.
    pub(crate) async fn unregister(
        &self,
        principal: Principal,
        name: &str,
        cuda: bool,
    ) -> Result<()> {
        let is_chosen = |region: &Arc<Region>| {
            region.device().is_some() == cuda && (name.is_empty() || region.name() == name)
        };
        let Some(regions) = self.reachable(principal).map(|regions| regions.unregister(is_chosen))
        else {
            return Ok(());
        };
        let began = Instant::now();
        while regions.is_leased() {
            if began.elapsed() > LEASE_PATIENCE {
                return Err(Error::unavailable(format!(
                    "the region is unregistered, but a request still uses it after {LEASE_PATIENCE:?}; do not reuse its memory until that has ended"
                )));
            }
            tokio::time::sleep(began.elapsed() / 10).await;
        }
        // Closing a handle can wait for the GPU.
        if cuda {
            blocking(move || {
                drop(regions);
                Ok(())
            })
            .await
        } else {
            Ok(())
        }
    }

    fn watch(self: &Arc<Self>, pid: u32, region: Weak<Region>) {
        let mut exporters = self.exporters.0.lock();
        if let Some(regions) = exporters.get_mut(&pid) {
            regions.retain(|region| region.strong_count() > 0);
            return regions.push(region);
        }
        let process =
            match Pid::from_raw(pid as i32).map(|pid| pidfd_open(pid, PidfdFlags::NONBLOCK)) {
                Some(Ok(process)) => Some(process),
                Some(Err(rustix::io::Errno::SRCH)) => None,
                _ => return,
            };
        exporters.insert(pid, vec![region]);
        let server = Arc::clone(self);
        tokio::spawn(async move {
            // It becomes readable when the process ends, and is never read.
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
