//! Plans draws for the device, and checks them against the rule that the host draws by.

use despina_engine::{Draw, Token};
use despina_tensor::{Error, Result};

/// A device sums the probabilities in its own order, and its exponential is approximate. So a token
/// is right if the host would draw it for any fraction that is at most this far from the planned one.
const FRACTION_SLACK: f64 = 1e-4;

/// Plans a draw from these logits. Consecutive slots get each kind of draw in turn.
pub fn plan(slot: usize, logits: &[f32]) -> Draw {
    let mut draw = Draw {
        temperature: [0.0, 1.0, 0.6][slot % 3],
        fraction: fastrand::Rng::with_seed(slot as u64).f64(),
        excluded: Vec::new(),
        needs_logits: slot % 5 == 4,
    };
    // Each excluded token is the one that would have been drawn.
    for _ in 0..[0, Draw::MAX_EXCLUDED, 0, 1][slot % 4] {
        draw.excluded.push(draw_on_host(&draw, draw.fraction, logits));
    }
    draw
}

/// Checks the token that a device has drawn from `logits`, which are finite.
pub fn check(draw: &Draw, token: Option<Token>, logits: &[f32]) -> Result<()> {
    let [first, expected, last] = [-FRACTION_SLACK, 0.0, FRACTION_SLACK]
        .map(|shift| draw_on_host(draw, draw.fraction + shift, logits));
    let found = match token {
        Some(token) if (first..=last).contains(&token) && !draw.excluded.contains(&token) => {
            return Ok(());
        }
        Some(token) => format!("token {token}"),
        None => "no token".to_owned(),
    };
    Err(Error::internal(format!(
        "a draw at temperature {} gave {found}, and the host draws token {expected}",
        draw.temperature
    )))
}

pub fn draw_on_host(draw: &Draw, fraction: f64, logits: &[f32]) -> Token {
    let allowed = (0..).zip(logits).filter(|(token, _)| !draw.excluded.contains(token));
    let (mut drawn, highest) = allowed
        .clone()
        .reduce(|best, next| if next.1 > best.1 { next } else { best })
        .expect("a vocabulary has more tokens than a draw can exclude");
    if draw.temperature == 0.0 {
        return drawn;
    }
    let weights = allowed
        .map(|(token, logit)| (token, f64::from((logit - highest) / draw.temperature).exp()));
    let mut remaining = fraction * weights.clone().map(|(_, weight)| weight).sum::<f64>();
    for (token, weight) in weights {
        drawn = token;
        remaining -= weight;
        if remaining < 0.0 {
            break;
        }
    }
    drawn
}
