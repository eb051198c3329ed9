//! Sets of variables.

use albireo_expr::{Expr, VarId};
use smallvec::SmallVec;

/// A bit set that needs no allocation for a query of ordinary size.
#[derive(Clone, Debug, Default)]
pub struct VarSet(SmallVec<[u64; 4]>);

impl VarSet {
    pub fn new() -> Self {
        Self::default()
    }

    /// The variables that an expression reads.
    pub fn of(expr: &Expr) -> Self {
        let mut set = Self::new();
        set.add_reads(expr);
        set
    }

    pub fn add_reads(&mut self, expr: &Expr) {
        expr.for_each_var(&mut |var| self.insert(var));
    }

    pub fn insert(&mut self, var: VarId) {
        let (word, bit) = locate(var);
        if self.0.len() <= word {
            self.0.resize(word + 1, 0);
        }
        self.0[word] |= bit;
    }

    pub fn remove(&mut self, var: VarId) {
        let (word, bit) = locate(var);
        if let Some(word) = self.0.get_mut(word) {
            *word &= !bit;
        }
    }

    pub fn contains(&self, var: VarId) -> bool {
        let (word, bit) = locate(var);
        self.0.get(word).is_some_and(|word| word & bit != 0)
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().all(|word| *word == 0)
    }

    pub fn add_all(&mut self, other: &Self) {
        if self.0.len() < other.0.len() {
            self.0.resize(other.0.len(), 0);
        }
        for (word, other) in self.0.iter_mut().zip(&other.0) {
            *word |= other;
        }
    }

    pub fn remove_all(&mut self, other: &Self) {
        for (word, other) in self.0.iter_mut().zip(&other.0) {
            *word &= !other;
        }
    }

    pub fn intersects(&self, other: &Self) -> bool {
        self.0.iter().zip(&other.0).any(|(a, b)| a & b != 0)
    }

    pub fn is_subset(&self, other: &Self) -> bool {
        let others = other.0.iter().chain(std::iter::repeat(&0));
        self.0.iter().zip(others).all(|(a, b)| a & !b == 0)
    }

    /// Whether the expression reads any of these variables.
    pub fn is_read_by(&self, expr: &Expr) -> bool {
        let mut found = false;
        expr.for_each_var(&mut |var| found |= self.contains(var));
        found
    }

    /// Whether the expression reads no variable but these.
    pub fn covers(&self, expr: &Expr) -> bool {
        let mut covered = true;
        expr.for_each_var(&mut |var| covered &= self.contains(var));
        covered
    }

    /// In ascending order.
    pub fn iter(&self) -> impl Iterator<Item = VarId> + '_ {
        (0u32..).zip(&self.0).flat_map(|(position, word)| {
            let mut rest = *word;
            std::iter::from_fn(move || {
                let bit = (rest != 0).then(|| rest.trailing_zeros())?;
                rest &= rest - 1;
                Some(VarId(position * 64 + bit))
            })
        })
    }
}

fn locate(var: VarId) -> (usize, u64) {
    (var.0 as usize / 64, 1 << (var.0 % 64))
}

impl Extend<VarId> for VarSet {
    fn extend<I: IntoIterator<Item = VarId>>(&mut self, vars: I) {
        for var in vars {
            self.insert(var);
        }
    }
}

impl FromIterator<VarId> for VarSet {
    fn from_iter<I: IntoIterator<Item = VarId>>(vars: I) -> Self {
        let mut set = Self::new();
        set.extend(vars);
        set
    }
}
