//! The cluster's secret, which signs members' cards and yields the tokens for calls to workers. The
//! secret itself never crosses the data plane.

use std::collections::VecDeque;

use despina_bus::Card;
use hmac::{Hmac, Mac};
use parking_lot::RwLock;
use sha2::Sha256;

/// A NATS that has lost its store may be given a new secret, which members learn at different
/// times.
const MAX_KNOWN_SECRETS: usize = 4;

/// The secrets that a member accepts, with the latest first.
pub struct Secret(RwLock<VecDeque<Vec<u8>>>);

impl Secret {
    pub fn new(secret: &[u8]) -> Self {
        Self(RwLock::new([secret.to_vec()].into()))
    }

    pub fn latest(&self) -> Vec<u8> {
        self.0.read()[0].clone()
    }

    /// Signs with this secret from now on. The last few secrets are still accepted.
    pub fn adopt(&self, secret: &[u8]) {
        let mut known = self.0.write();
        known.retain(|known| known != secret);
        known.push_front(secret.to_vec());
        known.truncate(MAX_KNOWN_SECRETS);
    }

    pub fn sign(&self, card: &mut Card) {
        card.signature = hex(mac(&self.latest(), &card_text(card)));
    }

    /// Returns the token that opens the calls of the card's member and of no other, or `None` if
    /// the card's signature is wrong.
    pub fn token_for(&self, card: &Card) -> Option<String> {
        let key = self.find_key(&card_text(card), &card.signature)?;
        Some(hex(mac(&key, &token_text(card.id))))
    }

    /// Returns whether the token opens the calls of the member with this id.
    pub fn admits(&self, id: u64, token: &str) -> bool {
        self.find_key(&token_text(id), token).is_some()
    }

    /// Returns the known secret under which `tag` is the MAC of `text`.
    fn find_key(&self, text: &str, tag: &str) -> Option<Vec<u8>> {
        let tag = u128::from_str_radix(tag, 16).ok()?.to_be_bytes();
        let known = self.0.read();
        known.iter().find(|key| mac(key, text).verify_truncated_left(&tag).is_ok()).cloned()
    }
}

/// Returns the text whose MAC is a card's signature.
fn card_text(Card { id, name, role, address, .. }: &Card) -> String {
    format!("card {}", serde_json::json!([id, name, role, address]))
}

/// Returns the text whose MAC is a member's token.
fn token_text(id: u64) -> String {
    format!("call {id}")
}

fn mac(key: &[u8], text: &str) -> Hmac<Sha256> {
    Hmac::new_from_slice(key).expect("a key may have any length").chain_update(text)
}

/// Returns the first half of a MAC, in hexadecimal.
fn hex(mac: Hmac<Sha256>) -> String {
    mac.finalize().into_bytes()[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use despina_bus::Role;

    use super::*;

    #[test]
    fn a_token_opens_one_member_and_comes_only_from_its_own_card() {
        let ours = Secret::new(b"a");
        let other = Secret::new(b"b");
        let mut card = Card {
            id: 1,
            name: String::new(),
            role: Role::Worker,
            address: String::new(),
            signature: String::new(),
            models: Vec::new(),
            has_rejoined: false,
        };
        ours.sign(&mut card);
        let token = ours.token_for(&card).unwrap();
        assert!(ours.admits(1, &token) && !ours.admits(2, &token) && !other.admits(1, &token));
        assert!(!ours.admits(1, &card.signature));
        assert_eq!(other.token_for(&card), None);
        assert_eq!(ours.token_for(&Card { address: "elsewhere:1".into(), ..card }), None);
        ours.adopt(b"b");
        assert!(ours.admits(1, &token));
    }
}
