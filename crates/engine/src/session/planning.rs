//! From text to plan, doing as little as possible for a statement that was seen before.
//!
//! A [`Prepared`] is a parsed text, shared by all sessions whose settings would plan it alike. It
//! remembers its last [`Planned`], which stays good until the catalog or the statistics change.

use std::hash::BuildHasher;
use std::sync::{Arc, OnceLock, Weak};

use albireo_schema::{Catalog, Table};
use albireo_sql::plan::Query;
use albireo_sql::{CopyDirection, OptimizeContext, Parsed, Statement};
use albireo_types::{Error, Result, SqlState, Type, Value};
use foldhash::quality::RandomState;
use parking_lot::Mutex;
use quick_cache::Weighter;
use quick_cache::sync::Cache;

use super::settings::PlanSettings;
use super::{Context, Session};
use crate::client::Field;

/// A plan's size follows its text's, so the cache is measured in bytes of text.
const CACHED_TEXT_BYTES: u64 = 4 << 20;
const LONGEST_CACHED_TEXT: usize = 64 << 10;
/// What even the shortest statement counts as.
const ENTRY_BYTES: u64 = 512;

pub(crate) struct PlanCache {
    entries: Cache<u64, Arc<Prepared>, TextBytes>,
    hasher: RandomState,
}

#[derive(Clone)]
struct TextBytes;

pub(super) struct Prepared {
    text: Box<str>,
    declared: Vec<Option<Type>>,
    settings: Arc<PlanSettings>,
    /// `None` if the text has no statement.
    pub parsed: Option<Parsed>,
    planned: Mutex<Option<Arc<Planned>>>,
}

pub(super) struct Planned {
    catalog: Weak<Catalog>,
    settings: Arc<PlanSettings>,
    statistics_epoch: u64,
    /// False if the parameters' types were held to what some client was promised earlier.
    inferred: bool,
    pub statement: Statement,
    pub parameters: Vec<Type>,
    pub fields: Option<Arc<[Field]>>,
    /// The optimized query, if it suits any values of the parameters.
    reusable: OnceLock<Option<Arc<Query>>>,
}

impl Default for PlanCache {
    fn default() -> Self {
        let entries = (CACHED_TEXT_BYTES / ENTRY_BYTES) as usize;
        Self {
            entries: Cache::with_weighter(entries, CACHED_TEXT_BYTES, TextBytes),
            hasher: RandomState::default(),
        }
    }
}

impl Weighter<u64, Arc<Prepared>> for TextBytes {
    fn weight(&self, _: &u64, prepared: &Arc<Prepared>) -> u64 {
        ENTRY_BYTES + prepared.text.len() as u64
    }
}

impl PlanCache {
    pub(super) fn get(
        &self,
        text: &str,
        declared: &[Option<Type>],
        settings: &Arc<PlanSettings>,
    ) -> Option<Arc<Prepared>> {
        if text.len() > LONGEST_CACHED_TEXT {
            return None;
        }
        let found = self
            .entries
            .get(&self.hasher.hash_one((text, declared, settings)))?;
        let same =
            *found.text == *text && found.declared == declared && found.settings == *settings;
        same.then_some(found)
    }

    /// Parses a text that holds at most one statement, unless it is known.
    pub(super) fn prepare(
        &self,
        text: &str,
        declared: &[Option<Type>],
        settings: &Arc<PlanSettings>,
    ) -> Result<Arc<Prepared>> {
        if let Some(prepared) = self.get(text, declared, settings) {
            return Ok(prepared);
        }
        let mut statements = albireo_sql::parse(text)?;
        if statements.len() > 1 {
            return Err(Error::new(
                SqlState::SYNTAX_ERROR,
                "cannot insert multiple commands into a prepared statement",
            ));
        }
        Ok(self.remember(text, statements.pop(), declared, settings))
    }

    pub(super) fn remember(
        &self,
        text: &str,
        parsed: Option<Parsed>,
        declared: &[Option<Type>],
        settings: &Arc<PlanSettings>,
    ) -> Arc<Prepared> {
        let mut prepared = Prepared::new(parsed, declared, settings);
        if text.len() > LONGEST_CACHED_TEXT {
            return Arc::new(prepared);
        }
        prepared.text = text.into();
        let prepared = Arc::new(prepared);
        self.entries.insert(
            self.hasher.hash_one((text, declared, settings)),
            prepared.clone(),
        );
        prepared
    }
}

impl Prepared {
    pub fn new(
        parsed: Option<Parsed>,
        declared: &[Option<Type>],
        settings: &Arc<PlanSettings>,
    ) -> Self {
        Self {
            text: Box::default(),
            declared: declared.to_vec(),
            settings: settings.clone(),
            parsed,
            planned: Mutex::new(None),
        }
    }

    fn bind(&self, context: &Context, fixed_types: Option<&[Type]>) -> Result<Arc<Planned>> {
        let parsed = self.parsed.as_ref();
        let parsed = parsed.ok_or_else(|| Error::internal("an empty query has no plan"))?;
        let declared = match fixed_types {
            Some(types) => &types.iter().copied().map(Some).collect(),
            None => &self.declared,
        };
        let statistics_epoch = context.engine().statistics.epoch();
        let bound = albireo_sql::bind(parsed, &context.binding(declared))?;
        let planned = Arc::new(Planned {
            catalog: Arc::downgrade(&context.catalog),
            settings: context.settings.plan.clone(),
            statistics_epoch,
            inferred: fixed_types.is_none(),
            fields: fields_of(&bound.statement),
            statement: bound.statement,
            parameters: bound.parameters,
            reusable: OnceLock::new(),
        });
        *self.planned.lock() = Some(planned.clone());
        Ok(planned)
    }
}

impl Planned {
    /// The plan to run with these values.
    pub fn query_for(
        &self,
        query: &Query,
        context: &Context,
        parameters: &[Value],
    ) -> Result<Arc<Query>> {
        let reusable = match self.reusable.get() {
            Some(reusable) => reusable,
            None => {
                let general = optimize(query, context, None)?;
                let suits_all = parameters.is_empty() || general.is_point_plan();
                self.reusable
                    .get_or_init(|| suits_all.then(|| Arc::new(general)))
            }
        };
        match reusable {
            Some(query) => Ok(query.clone()),
            None => optimize(query, context, Some(parameters)).map(Arc::new),
        }
    }

    pub fn locked_tables(&self) -> &[Arc<Table>] {
        match &self.statement {
            Statement::Query(query) => &query.locked_tables,
            Statement::Explain(query, options) if options.analyze => &query.locked_tables,
            Statement::Copy(copy) => match &copy.direction {
                CopyDirection::In { query, .. } | CopyDirection::Out { query } => {
                    &query.locked_tables
                }
            },
            _ => &[],
        }
    }

    fn touches_one_key(&self) -> bool {
        let query = self.reusable.get().and_then(Option::as_ref);
        matches!(self.statement, Statement::Query(_))
            && query.is_some_and(|query| query.touches_one_key())
    }

    fn is_for(&self, catalog: &Arc<Catalog>) -> bool {
        std::ptr::eq(self.catalog.as_ptr(), Arc::as_ptr(catalog))
    }
}

pub(crate) fn optimize(
    query: &Query,
    context: &Context,
    parameters: Option<&[Value]>,
) -> Result<Query> {
    let engine = context.engine();
    let optimizing = OptimizeContext {
        statistics: context,
        engine: context.settings.plan.engine,
        env: context,
        parameters,
        vectorizable: &|plan, query| engine.analytics.supports(plan, query),
    };
    albireo_sql::optimize(query.clone(), &optimizing)
}

fn fields_of(statement: &Statement) -> Option<Arc<[Field]>> {
    match statement {
        Statement::Query(query) => {
            let fields = query.columns.as_ref()?.iter().map(|column| Field {
                name: column.name.clone(),
                ty: column.ty,
                table: column.origin.map_or(0, |(table, _)| table),
                attribute: column
                    .origin
                    .map_or(0, |(_, column)| column.0.cast_signed() + 1),
                binary: false,
            });
            Some(fields.collect())
        }
        Statement::Explain(..) => Some([Field::text("QUERY PLAN")].into()),
        _ => None,
    }
}

impl Session {
    /// Enough to describe a statement. Only a snapshot tells whether another node has changed the catalog.
    pub(super) fn describe_prepared(&mut self, prepared: &Prepared) -> Result<Arc<Planned>> {
        Ok(self.start(prepared, None)?.1)
    }

    /// Takes a statement's snapshot, and gives a plan that is right for that snapshot's catalog.
    pub(super) fn start(
        &mut self,
        prepared: &Prepared,
        fixed_types: Option<&[Type]>,
    ) -> Result<(Context, Arc<Planned>)> {
        let context = self.snapshot()?;
        let planned = match self.last_plan(prepared, fixed_types) {
            Some(planned) => planned,
            None => prepared.bind(&context, fixed_types)?,
        };
        Ok((context, planned))
    }

    /// Like `start`, for a caller that runs the statement again if it asks to.
    pub(super) fn start_or_continue(
        &mut self,
        prepared: &Prepared,
        fixed_types: Option<&[Type]>,
    ) -> Result<(Context, Arc<Planned>)> {
        if self.block().kept_view.is_some()
            && let Some(planned) = self.last_plan(prepared, fixed_types)
            && planned.touches_one_key()
            && let Some(context) = self.kept_snapshot()
        {
            return Ok((context, planned));
        }
        self.start(prepared, fixed_types)
    }

    fn last_plan(
        &mut self,
        prepared: &Prepared,
        fixed_types: Option<&[Type]>,
    ) -> Option<Arc<Planned>> {
        let planned = prepared.planned.lock().clone()?;
        let good = planned.is_for(self.block().catalog.current())
            && planned.statistics_epoch == self.state.engine.statistics.epoch()
            && planned.settings == self.state.settings.borrow().current().plan
            && fixed_types.map_or(planned.inferred, |types| types == planned.parameters);
        good.then_some(planned)
    }
}
