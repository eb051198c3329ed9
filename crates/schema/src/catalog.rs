//! One database's objects at one moment.

use std::collections::BTreeMap;
use std::sync::Arc;

use albireo_types::{DataspaceId, Oid};
use serde::{Deserialize, Serialize};

use crate::{Relation, Table};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Database {
    pub oid: Oid,
    pub name: String,
    pub owner: Oid,
    /// Where tables live unless they ask for their own sharding.
    pub dataspace: DataspaceId,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Role {
    pub oid: Oid,
    pub name: String,
    pub superuser: bool,
    /// A SCRAM verifier, in the form of `pg_authid.rolpassword`.
    pub verifier: Option<String>,
}

/// What SQL calls a schema.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Namespace {
    pub oid: Oid,
    pub name: String,
    pub owner: Oid,
}

#[derive(Clone, Debug)]
pub struct Catalog {
    pub database: Database,
    roles: BTreeMap<Oid, Arc<Role>>,
    namespaces: BTreeMap<Oid, Arc<Namespace>>,
    relations: BTreeMap<Oid, Relation>,
    names: BTreeMap<Oid, BTreeMap<Arc<str>, Oid>>,
}

impl Role {
    pub const SUPERUSER: Oid = 10;
}

impl Namespace {
    pub const PG_CATALOG: Oid = 11;
    pub const ALBIREO: Oid = 12;
    pub const PUBLIC: Oid = 2200;

    pub fn is_system(&self) -> bool {
        matches!(self.oid, Self::PG_CATALOG | Self::ALBIREO)
    }
}

impl Catalog {
    pub fn new(database: Database) -> Self {
        Self {
            database,
            roles: BTreeMap::new(),
            namespaces: BTreeMap::new(),
            relations: BTreeMap::new(),
            names: BTreeMap::new(),
        }
    }

    pub fn roles(&self) -> impl Iterator<Item = &Role> {
        self.roles.values().map(Arc::as_ref)
    }

    pub fn role(&self, oid: Oid) -> Option<&Role> {
        self.roles.get(&oid).map(Arc::as_ref)
    }

    pub fn namespaces(&self) -> impl Iterator<Item = &Namespace> {
        self.namespaces.values().map(Arc::as_ref)
    }

    pub fn namespace(&self, oid: Oid) -> Option<&Namespace> {
        self.namespaces.get(&oid).map(Arc::as_ref)
    }

    pub fn namespace_named(&self, name: &str) -> Option<&Namespace> {
        self.namespaces().find(|namespace| namespace.name == name)
    }

    /// The name of a relation's schema, for messages.
    pub fn namespace_name(&self, oid: Oid) -> &str {
        self.namespace(oid).map_or("", |namespace| &namespace.name)
    }

    pub fn relations(&self) -> impl Iterator<Item = &Relation> {
        self.relations.values()
    }

    pub fn tables(&self) -> impl Iterator<Item = &Arc<Table>> {
        self.relations().filter_map(|relation| match relation {
            Relation::Table(table) => Some(table),
            _ => None,
        })
    }

    pub fn relation(&self, oid: Oid) -> Option<&Relation> {
        self.relations.get(&oid)
    }

    pub fn table(&self, oid: Oid) -> Option<&Arc<Table>> {
        match self.relation(oid) {
            Some(Relation::Table(table)) => Some(table),
            _ => None,
        }
    }

    pub fn relation_in(&self, namespace: Oid, name: &str) -> Option<&Relation> {
        self.relation(*self.names.get(&namespace)?.get(name)?)
    }

    /// Finds an unqualified name. `pg_catalog` is searched first unless the path places it.
    pub fn search(&self, search_path: &[String], name: &str) -> Option<&Relation> {
        let placed = search_path.iter().any(|schema| schema == "pg_catalog");
        let implicit = (!placed).then_some(Namespace::PG_CATALOG);
        let listed = search_path
            .iter()
            .filter_map(|schema| self.namespace_named(schema))
            .map(|namespace| namespace.oid);
        implicit
            .into_iter()
            .chain(listed)
            .find_map(|namespace| self.relation_in(namespace, name))
    }

    pub fn put_role(&mut self, role: Role) {
        self.roles.insert(role.oid, Arc::new(role));
    }

    pub fn put_namespace(&mut self, namespace: Namespace) {
        self.namespaces.insert(namespace.oid, Arc::new(namespace));
    }

    /// Adds or replaces a relation. A table brings its indexes.
    pub fn put_relation(&mut self, relation: Relation) {
        self.remove(relation.oid());
        if let Relation::Table(table) = &relation {
            for position in 0..table.indexes.len() {
                self.link(Relation::Index(table.clone(), position));
            }
        }
        self.link(relation);
    }

    /// Removes the role, schema or relation with this OID. A table takes its indexes with it.
    pub fn remove(&mut self, oid: Oid) {
        self.roles.remove(&oid);
        self.namespaces.remove(&oid);
        if let Some(Relation::Table(table)) = self.unlink(oid) {
            for index in &table.indexes {
                self.unlink(index.oid);
            }
        }
    }

    fn link(&mut self, relation: Relation) {
        let names = self.names.entry(relation.namespace()).or_default();
        names.insert(relation.name().into(), relation.oid());
        self.relations.insert(relation.oid(), relation);
    }

    fn unlink(&mut self, oid: Oid) -> Option<Relation> {
        let relation = self.relations.remove(&oid)?;
        // Changes are replayed in any order, so the name may have passed to another relation.
        if let Some(names) = self.names.get_mut(&relation.namespace())
            && names.get(relation.name()) == Some(&oid)
        {
            names.remove(relation.name());
        }
        Some(relation)
    }
}
