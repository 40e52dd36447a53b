//! Follows one worker. It gets requests for as long as its reports come.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use despina_proto::cluster::{ModelKey, Watcher};
use despina_tensor::{ErrorKind, Result};
use tokio::sync::mpsc;

use super::{
    Gateway,
    fleet::{Peer, Post},
};
use crate::link::cause;

const RETRY: Duration = Duration::from_millis(250);

/// `None` for a model that this gateway cannot serve.
type Posts = HashMap<ModelKey, Option<Post>>;

pub async fn follow(gateway: Arc<Gateway>, peer: Arc<Peer>, mut asking: Option<mpsc::Sender<()>>) {
    let (name, address, mut has_warned) = (&peer.name, &peer.link.address, false);
    loop {
        let mut posts = Posts::new();
        let outcome = watch(&gateway, &peer, &mut posts, &mut asking).await;
        gateway.connected.lock().remove(&peer.id);
        (asking, has_warned) = (None, has_warned && posts.is_empty());
        for (key, post) in posts {
            drop(post);
            gateway.reconcile(&key.name, true);
        }
        match outcome {
            Ok(()) => break tracing::info!("worker '{name}' has left"),
            Err(error) if !std::mem::replace(&mut has_warned, true) => {
                tracing::warn!(
                    "worker '{name}' at {address} gets no requests until it answers: {error}"
                );
            }
            Err(_) if !gateway.expects(peer.id) => break,
            Err(_) => {}
        }
        tokio::time::sleep(RETRY).await;
    }
    gateway.membership.lock().heard.remove(&peer.id);
}

/// Ends without an error if the worker leaves. Each call begins with a snapshot of its blocks.
async fn watch(
    gateway: &Arc<Gateway>,
    peer: &Arc<Peer>,
    posts: &mut Posts,
    asking: &mut Option<mpsc::Sender<()>>,
) -> Result<()> {
    let request = peer.link.request(Watcher { gateway: gateway.id });
    let mut reports = peer.link.client().watch(request).await.map_err(cause)?.into_inner();
    gateway.connected.lock().insert(peer.id, Arc::clone(peer));
    while let Some(report) = reports.message().await.map_err(cause)? {
        let mut changed = Vec::new();
        for listing in &report.listings {
            let Some(key) = &listing.key else { continue };
            if !posts.contains_key(key) {
                let (name, worker) = (&key.name, &peer.name);
                let post = match gateway.fleet(key, peer).await {
                    Ok(fleet) => fleet.join(Arc::clone(peer)),
                    Err(error) if error.kind() == ErrorKind::Unavailable => return Err(error),
                    Err(error) => {
                        tracing::warn!(
                            "model '{name}' of worker '{worker}' is not served: {error}"
                        );
                        None
                    }
                };
                if post.is_some() {
                    tracing::info!(
                        "worker '{worker}' serves model '{name}' version {}",
                        key.version
                    );
                }
                posts.insert(key.clone(), post);
            }
            if posts[key].as_ref().is_some_and(|post| post.update(listing)) {
                changed.push(key.name.clone());
            }
        }
        let listed: HashSet<_> = report.listings.iter().filter_map(|it| it.key.as_ref()).collect();
        for (key, post) in posts.extract_if(|key, _| !listed.contains(key)) {
            post.into_iter().for_each(Post::retire);
            changed.push(key.name);
        }
        let down: HashSet<_> = report.down.iter().collect();
        changed.iter().for_each(|name| gateway.reconcile(name, down.contains(name)));
        down.into_iter().for_each(|name| gateway.note_unavailable(name));
        *asking = None;
    }
    Ok(())
}
