//! The grammar of an object's members, which may come in any order.
//!
//! A rule in llguidance can carry a 64-bit parameter. Here each bit says that one member has been
//! written, so that no member comes twice and the object cannot end without a required one.

use super::lark::{Lark, any_of};

/// The number of members that the parameter has a bit for.
const TRACKED_MEMBERS: usize = 64;

/// The members that an object may have. Each is an expression for a key and its value.
#[derive(Default)]
pub struct Members {
    pub required: Vec<String>,
    pub optional: Vec<String>,
    /// A member whose key the schema does not list, which may come any number of times.
    pub other: Option<String>,
    /// Whether the object must have some member.
    pub needs_one: bool,
}

impl Members {
    /// Returns an expression for the members, with `separator` between each two.
    ///
    /// Required members that have no bit come last, in their order. Optional members that have no bit
    /// may be repeated.
    pub fn in_any_order(self, lark: &mut Lark, separator: &str) -> String {
        let Self { required: mut tracked, mut optional, other, needs_one } = self;
        let last = tracked.split_off(tracked.len().min(TRACKED_MEMBERS));
        let required_count = tracked.len();
        let mut untracked =
            optional.split_off(optional.len().min(TRACKED_MEMBERS - required_count));
        tracked.append(&mut optional);
        untracked.extend(other);
        let untracked = (!untracked.is_empty()).then(|| lark.rule(&any_of(untracked)));

        let mut first = Vec::new();
        if tracked.is_empty() {
            first.extend(untracked.map(|member| format!("{member} ({separator} {member})*")));
        } else {
            let rest = lark.new_rule_name();
            let mut next = vec![match required_count {
                0 => r#""""#.to_owned(),
                count => format!(r#""" %if is_ones([0:{count}])"#),
            }];
            for (bit, member) in tracked.iter().enumerate() {
                let member = lark.rule(member);
                first.push(format!("{member} {rest}::{:#x}", 1u64 << bit));
                next.push(format!(
                    "{separator} {member} {rest}::set_bit({bit}) %if bit_clear({bit})"
                ));
            }
            if let Some(member) = untracked {
                first.push(format!("{member} {rest}::0x0"));
                next.push(format!("{separator} {member} {rest}::_"));
            }
            lark.define(&format!("{rest}::_"), &next.join(" | "));
        }
        if first.is_empty() || (required_count == 0 && !needs_one) {
            first.push(String::new());
        }
        let last: String = last.iter().map(|member| format!(" {separator} {member}")).collect();
        any_of(first) + &last
    }
}
