//! The two ends of a connection, and the process at the far one.

use std::{
    fs,
    net::SocketAddr,
    sync::{Arc, OnceLock},
};

use http::HeaderMap;

pub struct Peer {
    pub local: SocketAddr,
    pub remote: SocketAddr,
    /// Over TLS, a name in our certificate.
    pub tls_name: Option<Arc<str>>,
    holder: OnceLock<Option<u32>>,
}

impl Peer {
    pub fn new(local: SocketAddr, remote: SocketAddr, tls_name: Option<Arc<str>>) -> Self {
        Self { local, remote, tls_name, holder: OnceLock::new() }
    }

    /// Whether a call with these headers began on this machine. A proxy on loopback calls for others.
    pub fn is_local(&self, headers: &HeaderMap) -> bool {
        let is_from_proxy = |name: &str| {
            matches!(name, "forwarded" | "via" | "x-real-ip") || name.starts_with("x-forwarded-")
        };
        self.remote.ip().to_canonical().is_loopback()
            && !headers.keys().any(|name| is_from_proxy(name.as_str()))
    }

    /// The client's process, if it is on this host, we may look into it, and it has the CUDA
    /// driver loaded. This reads much of /proc, so it must not run on a connection's thread.
    pub fn cuda_process(&self) -> Option<u32> {
        let pid = (*self.holder.get_or_init(|| first_holder(&self.far_socket()?)))?;
        fs::read_to_string(format!("/proc/{pid}/maps")).ok()?.contains("/libcuda.so").then_some(pid)
    }

    /// The inode of the client's end.
    fn far_socket(&self) -> Option<String> {
        // The kernel writes each 32 bits of an address as a number in the machine's byte order.
        let spell = |address: SocketAddr, is_v6: bool| {
            let bytes = match address.ip().to_canonical() {
                std::net::IpAddr::V4(ip) if is_v6 => ip.to_ipv6_mapped().octets().to_vec(),
                std::net::IpAddr::V4(ip) => ip.octets().to_vec(),
                std::net::IpAddr::V6(ip) => ip.octets().to_vec(),
            };
            let words =
                bytes.as_chunks().0.iter().map(|&word| format!("{:08X}", u32::from_ne_bytes(word)));
            format!("{}:{:04X}", words.collect::<String>(), address.port())
        };
        [("tcp", false), ("tcp6", true)].into_iter().find_map(|(table, is_v6)| {
            let ends = format!(" {} {} ", spell(self.remote, is_v6), spell(self.local, is_v6));
            let table = fs::read_to_string(format!("/proc/net/{table}")).ok()?;
            Some(
                table
                    .lines()
                    .find(|line| line.contains(&ends))?
                    .split_whitespace()
                    .nth(9)?
                    .to_owned(),
            )
        })
    }
}

/// After a fork there are several. A child cannot use its parent's CUDA memory, so the parent counts.
fn first_holder(inode: &str) -> Option<u32> {
    let socket = format!("socket:[{inode}]");
    let holds = |pid: &u32| {
        let mut files = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        files.any(|file| {
            fs::read_link(file.path()).is_ok_and(|target| target.as_os_str() == &*socket)
        })
    };
    let pids = fs::read_dir("/proc")
        .ok()?
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let holders = Vec::from_iter(pids.filter(holds));
    let parent = |pid: &u32| {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        stat.rsplit_once(')')?.1.split_whitespace().nth(1)?.parse().ok()
    };
    let mut roots =
        holders.iter().filter(|pid| parent(pid).is_some_and(|it| !holders.contains(&it)));
    roots.next().filter(|_| roots.next().is_none()).copied()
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
}
