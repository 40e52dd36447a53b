//! The accounting of KV memory. Nothing here touches the bytes of a page.
//!
//! KV memory is one pool of *pages* of equal size, whatever a model's layers keep. Attention layers
//! that see equally far back form a *group*. A *block* is the pages that hold 16 tokens of one
//! group, or the state of all recurrent layers. Most models have one group, and a page for a block.
//!
//! A sequence can *resume* after any 16 tokens for which the prefix cache has:
//!
//! - every earlier block of the group that attends to all tokens;
//! - the blocks that lie in the window of each other group;
//! - a *checkpoint*, which is a copy of the recurrent layers' state after just those tokens.

mod block_pool;
mod checkpoints;
mod geometry;
mod layout;
mod manager;
mod page_plan;
mod page_table;
#[cfg(test)]
mod tests;
mod transfer;

pub use self::{
    block_pool::{KvEvent, PageId},
    checkpoints::CHECKPOINT_TOKENS,
    geometry::{KvGeometry, KvGroup, StatePages},
    layout::{KvFormat, KvLayer, KvLayout, KvShape, StateShape},
    manager::KvManager,
    page_plan::{LINE_BYTES, PagePlan, Place, StatePiece},
    page_table::{Checkpoint, GroupPages, PageTable},
    transfer::Import,
};
