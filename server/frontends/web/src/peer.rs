//! The two ends of a connection, and the client's process if that is on this machine.

use std::{
    fs,
    net::SocketAddr,
    sync::{Arc, OnceLock},
};

use http::HeaderMap;
use procfs_core::{ExplicitSystemInfo, FromRead, FromReadSI, net::TcpNetEntries, process::Stat};

/// The parser of `/proc/net/tcp` uses only the byte order.
const SYSTEM_INFO: ExplicitSystemInfo = ExplicitSystemInfo {
    is_little_endian: cfg!(target_endian = "little"),
    boot_time_secs: 0,
    ticks_per_second: 0,
    page_size: 0,
};

/// What the server knows about the client at the other end of one connection.
pub struct Peer {
    /// The address at which the client reached the server.
    pub local: SocketAddr,
    pub remote: SocketAddr,
    /// A name in the server's certificate, or `None` if the connection has no TLS.
    pub tls_name: Option<Arc<str>>,
    /// The id of the client's process, which is looked up at most once.
    client_pid: OnceLock<Option<u32>>,
}

impl Peer {
    pub fn new(local: SocketAddr, remote: SocketAddr, tls_name: Option<Arc<str>>) -> Self {
        Self { local, remote, tls_name, client_pid: OnceLock::new() }
    }

    /// Returns whether the caller's connection is encrypted.
    pub fn is_tls(&self) -> bool {
        self.tls_name.is_some()
    }

    /// Returns whether a call with these headers began on this machine. A call through a proxy on
    /// loopback does not count, since the proxy calls on behalf of other machines.
    pub fn is_local(&self, headers: &HeaderMap) -> bool {
        let is_from_proxy = |name: &str| {
            matches!(name, "forwarded" | "via" | "x-real-ip") || name.starts_with("x-forwarded-")
        };
        self.remote.ip().to_canonical().is_loopback()
            && !headers.keys().any(|name| is_from_proxy(name.as_str()))
    }

    /// Returns the id of the client's process, if that process is on this host, may be inspected,
    /// and has loaded the CUDA driver.
    ///
    /// This reads much of `/proc`, so it must not run on a network thread.
    pub fn cuda_process(&self) -> Option<u32> {
        let find_pid = || process_with_socket(self.client_socket_inode()?);
        let pid = (*self.client_pid.get_or_init(find_pid))?;
        let mappings = fs::read_to_string(format!("/proc/{pid}/maps")).ok()?;
        mappings.contains("/libcuda.so").then_some(pid)
    }

    /// Returns the inode of the client's end of the connection, if the kernel lists that end.
    fn client_socket_inode(&self) -> Option<u64> {
        // An IPv6 socket shows an IPv4 address in its mapped form.
        let canonical = |address: SocketAddr| (address.ip().to_canonical(), address.port());
        ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().find_map(|table| {
            let TcpNetEntries(sockets) = TcpNetEntries::from_file(table, &SYSTEM_INFO).ok()?;
            let client_end = sockets.iter().find(|socket| {
                canonical(socket.local_address) == canonical(self.remote)
                    && canonical(socket.remote_address) == canonical(self.local)
            })?;
            Some(client_end.inode)
        })
    }
}

/// Returns the id of the process that has this socket open.
///
/// After a fork several processes have it open. A child cannot use its parent's CUDA memory, so the
/// parent is returned. If the processes have no single parent among them, `None` is returned.
fn process_with_socket(inode: u64) -> Option<u32> {
    let link_target = format!("socket:[{inode}]");
    let has_socket = |pid: &u32| {
        let Ok(descriptors) = fs::read_dir(format!("/proc/{pid}/fd")) else { return false };
        descriptors.flatten().any(|descriptor| {
            fs::read_link(descriptor.path()).is_ok_and(|target| target.as_os_str() == &*link_target)
        })
    };
    let entries = fs::read_dir("/proc").ok()?.flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let holders: Vec<u32> = pids.filter(has_socket).collect();

    let is_topmost =
        |pid: &&u32| parent_pid(**pid).is_some_and(|parent| !holders.contains(&parent));
    let mut topmost = holders.iter().filter(is_topmost);
    let pid = *topmost.next()?;
    topmost.next().is_none().then_some(pid)
}

fn parent_pid(pid: u32) -> Option<u32> {
    Stat::from_file(format!("/proc/{pid}/stat")).ok()?.ppid.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_caller_on_loopback_with_no_proxy_is_local() {
        let is_local = |remote: &str, header: &'static str| {
            let peer = Peer::new("192.0.2.1:80".parse().unwrap(), remote.parse().unwrap(), None);
            let header = (http::HeaderName::from_static(header), "x".parse().unwrap());
            peer.is_local(&HeaderMap::from_iter([header]))
        };
        for remote in ["127.0.0.2:9", "[::1]:9", "[::ffff:127.0.0.1]:9"] {
            assert!(is_local(remote, "host") && !is_local(remote, "x-forwarded-for"));
        }
        for remote in ["192.0.2.1:9", "192.0.2.7:9", "0.0.0.0:0", "[2001:db8::1]:9"] {
            assert!(!is_local(remote, "host"));
        }
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn the_process_of_a_client_on_loopback_is_found() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let local = listener.local_addr().unwrap();
        let client = std::net::TcpStream::connect(local).unwrap();
        let peer = Peer::new(local, client.local_addr().unwrap(), None);
        let inode = peer.client_socket_inode().unwrap();
        assert_eq!(process_with_socket(inode), Some(std::process::id()));
    }
}
