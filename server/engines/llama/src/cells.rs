//! Counts llama.cpp's KV cells, which it does not report. A cell holds one token, for every
//! sequence that shares it.

/// Our own number for a cell. It has nothing to do with where llama.cpp keeps that cell.
pub type CellId = u32;

/// Counts the references to each cell. A cell is *pinned* while a running sequence holds it.
#[derive(Default)]
pub struct CellPool {
    /// The counts of each cell, indexed by its id.
    holders: Vec<Holders>,
    /// The ids that no slot holds.
    free_ids: Vec<CellId>,
    pinned: usize,
}

/// The number of slots that hold one cell, and the number of those that are running.
#[derive(Clone, Copy)]
struct Holders {
    all: u16,
    running: u16,
}

impl CellPool {
    /// Returns the number of cells that any slot holds, whether it is running or idle.
    pub fn used(&self) -> usize {
        self.holders.len() - self.free_ids.len()
    }

    /// Returns the number of cells that a running sequence holds. The others can be evicted.
    pub fn pinned(&self) -> usize {
        self.pinned
    }

    pub fn count_unpinned(&self, cells: &[CellId]) -> usize {
        cells.iter().filter(|&&cell| self.holders[cell as usize].running == 0).count()
    }

    /// Returns an unused cell, which a running sequence now holds.
    pub fn allocate(&mut self) -> CellId {
        let cell = self.free_ids.pop().unwrap_or_else(|| {
            self.holders.push(Holders { all: 0, running: 0 });
            self.holders.len() as CellId - 1
        });
        self.share(&[cell]);
        cell
    }

    /// Adds a running sequence to the holders of `cells`.
    pub fn share(&mut self, cells: &[CellId]) {
        for &cell in cells {
            let holders = &mut self.holders[cell as usize];
            self.pinned += usize::from(holders.running == 0);
            holders.all += 1;
            holders.running += 1;
        }
    }

    /// Records that one holder of `cells` has stopped running.
    pub fn unpin(&mut self, cells: &[CellId]) {
        for &cell in cells {
            let holders = &mut self.holders[cell as usize];
            holders.running -= 1;
            self.pinned -= usize::from(holders.running == 0);
        }
    }

    /// Removes an idle slot from the holders of `cells`.
    pub fn release(&mut self, cells: &[CellId]) {
        for &cell in cells {
            let holders = &mut self.holders[cell as usize];
            holders.all -= 1;
            if holders.all == 0 {
                self.free_ids.push(cell);
            }
        }
    }
}
