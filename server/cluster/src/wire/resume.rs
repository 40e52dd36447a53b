//! Converts a resumed generation and its progress to messages, and back.

use despina_core::resume::{GeneratedToken, Progress, ResumeState, Resumption, Stage};
use despina_proto::cluster as message;
use despina_tensor::{Error, Result};
use despina_text::TokenLogprobs;

pub fn pack_resumption(resumption: Resumption) -> message::Resumption {
    let Resumption { prompt, sampling, seed, max_tokens, end_tokens, banned, state } = resumption;
    let choices = state.generated.into_iter().map(|tokens| message::Choice {
        is_finished: tokens.is_none(),
        tokens: tokens.unwrap_or_default(),
    });
    message::Resumption {
        prompt,
        sampling: serde_json::to_vec(&sampling).expect("it is plain data").into(),
        seed,
        max_tokens: max_tokens as u64,
        end_tokens,
        banned: banned.into_iter().map(|tokens| message::Tokens { tokens }).collect(),
        choices: choices.collect(),
        is_prefill: state.stage == Stage::Prefill,
    }
}

pub fn unpack_resumption(resumption: message::Resumption) -> Result<Resumption> {
    let sampling = serde_json::from_slice(&resumption.sampling).map_err(|error| {
        Error::unsupported(format!("a gateway's sampling options cannot be read: {error}"))
            .with_advice("run the same release on every member")
    })?;
    let generated = (resumption.choices.into_iter())
        .map(|choice| (!choice.is_finished).then_some(choice.tokens))
        .collect();
    let stage = if resumption.is_prefill { Stage::Prefill } else { Stage::Decode };
    Ok(Resumption {
        prompt: resumption.prompt,
        sampling,
        seed: resumption.seed,
        max_tokens: resumption.max_tokens as usize,
        end_tokens: resumption.end_tokens,
        banned: resumption.banned.into_iter().map(|banned| banned.tokens).collect(),
        state: ResumeState { generated, stage },
    })
}

pub fn pack_progress(progress: Progress) -> message::Progress {
    let tokens = progress.tokens.into_iter().map(|generated| message::GeneratedToken {
        choice: generated.choice as u32,
        token: generated.token,
        score: generated.score.map(pack_score),
        is_last: generated.is_last,
    });
    message::Progress {
        tokens: tokens.collect(),
        cached_tokens: progress.cached_tokens as u64,
        prompt_scores: progress.prompt_scores.into_iter().map(pack_score).collect(),
    }
}

pub fn unpack_progress(progress: message::Progress) -> Progress {
    let tokens = progress.tokens.into_iter().map(|generated| GeneratedToken {
        choice: generated.choice as usize,
        token: generated.token,
        score: generated.score.map(unpack_score),
        is_last: generated.is_last,
    });
    Progress {
        tokens: tokens.collect(),
        cached_tokens: progress.cached_tokens as usize,
        prompt_scores: progress.prompt_scores.into_iter().map(unpack_score).collect(),
    }
}

fn pack_score(TokenLogprobs { token, logprob, rank, top }: TokenLogprobs) -> message::Score {
    let (top_tokens, top_logprobs) = top.into_iter().unzip();
    message::Score { token, logprob, rank: rank as u64, top_tokens, top_logprobs }
}

fn unpack_score(score: message::Score) -> TokenLogprobs {
    TokenLogprobs {
        token: score.token,
        logprob: score.logprob,
        rank: score.rank as usize,
        top: score.top_tokens.into_iter().zip(score.top_logprobs).collect(),
    }
}
