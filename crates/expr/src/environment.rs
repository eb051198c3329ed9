//! What an expression needs from outside itself.

use albireo_types::{Error, FormatSettings, Result, Value};

use crate::{SubqueryId, VarId};

/// The session, as functions see it.
pub trait Environment {
    /// Its `now` is the start of the transaction.
    fn format(&self) -> &FormatSettings;

    /// Fails once the statement is cancelled. Loops that can run long call it.
    fn check_interrupt(&self) -> Result<()> {
        Ok(())
    }

    /// Arguments are never null. A set-returning function gives an array, of records if it has several
    /// columns.
    fn call(&self, function: SessionFunction, _arguments: &[Value]) -> Result<Value> {
        Err(Error::internal(format!("{function:?} needs a session")))
    }
}

/// Serves every function that does not need a session.
impl Environment for FormatSettings {
    fn format(&self) -> &FormatSettings {
        self
    }
}

/// The current row and the statement's parameters.
pub trait Scope {
    fn var(&self, var: VarId) -> &Value;
    fn parameter(&self, position: usize) -> &Value;
    fn environment(&self) -> &dyn Environment;
    fn subquery(&mut self, id: SubqueryId, arguments: &[Value]) -> Result<Value>;
}

/// Functions that the registry declares and the engine implements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SessionFunction {
    /// `nextval(regclass) -> bigint`
    NextVal,
    /// `currval(regclass) -> bigint`
    CurrVal,
    /// `lastval() -> bigint`
    LastVal,
    /// `setval(regclass, bigint [, boolean]) -> bigint`
    SetVal,
    /// `pg_get_serial_sequence(text, text) -> text`
    SerialSequence,
    /// `current_setting(text [, boolean]) -> text`
    CurrentSetting,
    /// `set_config(text, text, boolean) -> text`
    SetConfig,
    /// `current_user`, `session_user`, `current_role` and `user`, as `name`
    CurrentUser,
    /// `current_database() -> name` and `current_catalog`
    CurrentDatabase,
    /// `current_schema() -> name`
    CurrentSchema,
    /// `current_schemas(boolean) -> name[]`
    CurrentSchemas,
    /// `version() -> text`
    Version,
    /// `pg_backend_pid() -> integer`
    BackendPid,
    /// `statement_timestamp() -> timestamptz`
    StatementTimestamp,
    /// `clock_timestamp() -> timestamptz`
    ClockTimestamp,
    /// `pg_sleep(double precision) -> void`
    Sleep,
    /// `pg_table_is_visible(oid) -> boolean`
    TableIsVisible,
    /// `pg_get_userbyid(oid) -> name`
    UserById,
    /// The cast from text to `regclass`.
    RelationByName,
    /// `to_regclass(text) -> regclass`
    RelationByNameOrNull,
    /// The cast from `regclass` to text.
    RelationName,
    /// The cast from text to `regnamespace`.
    NamespaceByName,
    /// The cast from `regnamespace` to text.
    NamespaceName,
    /// `albireo.flush(regclass) -> void`
    Flush,
    /// `albireo.compact(regclass) -> void`
    Compact,
    /// `albireo.check_table(regclass) -> setof (structure text, key text, problem text)`
    CheckTable,
    /// `albireo.split_shard(shard bigint) -> bigint`
    SplitShard,
    /// `albireo.split_shard(regclass, key text) -> bigint`
    SplitTable,
    /// `albireo.merge_shards(bigint, bigint) -> void`
    MergeShards,
    /// `albireo.move_shard(shard bigint, [from_node bigint,] to_node bigint) -> void`
    MoveShard,
    /// `albireo.drain_node(bigint) -> void`
    DrainNode,
}
