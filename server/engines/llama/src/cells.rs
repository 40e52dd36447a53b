//! Counts llama.cpp's KV cells, which it does not report. A cell holds one token, for every
//! sequence that shares it.

pub type Cell = u32;

#[derive(Default)]
pub struct Cells {
    holders: Vec<Holders>,
    blank: Vec<Cell>,
    pinned: usize,
}

#[derive(Clone, Copy)]
struct Holders {
    all: u16,
    running: u16,
}

impl Cells {
    pub fn used(&self) -> usize {
        self.holders.len() - self.blank.len()
    }

    /// Those that a running sequence holds. The others can be evicted.
    pub fn pinned(&self) -> usize {
        self.pinned
    }

    pub fn count_unpinned(&self, cells: &[Cell]) -> usize {
        cells.iter().filter(|&&cell| self.holders[cell as usize].running == 0).count()
    }

    /// A blank cell, for a running sequence.
    pub fn take(&mut self) -> Cell {
        let cell = self.blank.pop().unwrap_or_else(|| {
            self.holders.push(Holders { all: 0, running: 0 });
            self.holders.len() as Cell - 1
        });
        self.share(&[cell]);
        cell
    }

    /// Adds a running sequence to their holders.
    pub fn share(&mut self, cells: &[Cell]) {
        for &cell in cells {
            let holders = &mut self.holders[cell as usize];
            self.pinned += usize::from(holders.running == 0);
            *holders = Holders { all: holders.all + 1, running: holders.running + 1 };
        }
    }

    /// One of their holders has stopped running.
    pub fn unpin(&mut self, cells: &[Cell]) {
        for &cell in cells {
            let holders = &mut self.holders[cell as usize];
            holders.running -= 1;
            self.pinned -= usize::from(holders.running == 0);
        }
    }

    /// A holder that is not running has gone.
    pub fn release(&mut self, cells: &[Cell]) {
        for &cell in cells {
            let holders = &mut self.holders[cell as usize];
            holders.all -= 1;
            if holders.all == 0 {
                self.blank.push(cell);
            }
        }
    }
}
