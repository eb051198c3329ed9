//! Transaction control and settings.

use albireo_types::Result;
use sqlparser::tokenizer::Token;

use super::reader::Reader;
use super::words::Words;
use crate::statement::{Control, IsolationLevel, TransactionModes};

/// Settings that SQL spells in several words.
const SPELLED_SETTINGS: &[(&str, &str)] = &[
    ("time zone", "timezone"),
    ("transaction isolation level", "transaction_isolation"),
    ("session authorization", "session_authorization"),
];

impl Reader<'_> {
    /// `None` if the statement is of another kind.
    pub fn control(&mut self) -> Result<Option<Control>> {
        self.refuse(
            "",
            &["commit prepared", "rollback prepared", "set constraints"],
        )?;
        let control = if self.eat("begin") {
            self.eat_any(&["work", "transaction"]);
            Control::Begin {
                modes: self.transaction_modes()?,
                start: false,
            }
        } else if self.eat("start") {
            self.require("transaction")?;
            Control::Begin {
                modes: self.transaction_modes()?,
                start: true,
            }
        } else if self.eat_any(&["commit", "end"]) {
            self.eat_any(&["work", "transaction"]);
            Control::Commit {
                chain: self.chain(),
            }
        } else if self.eat("abort") {
            self.eat_any(&["work", "transaction"]);
            Control::Rollback {
                chain: self.chain(),
            }
        } else if self.eat("rollback") {
            self.eat_any(&["work", "transaction"]);
            if self.eat("to") {
                Control::RollbackTo(self.name_after("savepoint")?)
            } else {
                Control::Rollback {
                    chain: self.chain(),
                }
            }
        } else if self.eat("savepoint") {
            Control::Savepoint(self.name()?.text)
        } else if self.eat("release") {
            Control::Release(self.name_after("savepoint")?)
        } else if self.eat("set") {
            self.set()?
        } else if self.eat("reset") {
            Control::Reset(self.setting_or_all()?)
        } else if self.eat("show") {
            Control::Show(self.setting_or_all()?)
        } else if self.eat_any(&["deallocate all", "deallocate prepare all"]) {
            Control::Deallocate(None)
        } else if self.eat("deallocate") {
            Control::Deallocate(Some(self.name_after("prepare")?))
        } else if self.eat("discard") {
            self.refuse("DISCARD", &["plans", "sequences", "temp", "temporary"])?;
            self.require("all")?;
            Control::DiscardAll
        } else {
            return Ok(None);
        };
        Ok(Some(control))
    }

    fn chain(&mut self) -> bool {
        self.choose(&[("and chain", true), ("and no chain", false)]) == Some(true)
    }

    /// The keyword is optional, and may itself be the name.
    fn name_after(&mut self, keyword: &str) -> Result<String> {
        if matches!(self.parser.token(1), Token::Word(_)) {
            self.eat(keyword);
        }
        Ok(self.name()?.text)
    }

    fn transaction_modes(&mut self) -> Result<TransactionModes> {
        let mut modes = TransactionModes::default();
        let mut first = true;
        while !self.at_end() {
            if !std::mem::take(&mut first) {
                self.eat_token(&Token::Comma);
            }
            self.refuse("a transaction that is", &["deferrable"])?;
            if self.eat("isolation level") {
                let level = self.choose(&[
                    ("read uncommitted", IsolationLevel::ReadUncommitted),
                    ("read committed", IsolationLevel::ReadCommitted),
                    ("repeatable read", IsolationLevel::RepeatableRead),
                    ("serializable", IsolationLevel::Serializable),
                ]);
                modes.isolation = Some(level.ok_or_else(|| self.unexpected())?);
            } else if let Some(read_only) =
                self.choose(&[("read only", true), ("read write", false)])
            {
                modes.read_only = Some(read_only);
            } else {
                self.require("not deferrable")?;
            }
        }
        Ok(modes)
    }

    fn some_transaction_modes(&mut self) -> Result<TransactionModes> {
        if self.at_end() {
            Err(self.unexpected())
        } else {
            self.transaction_modes()
        }
    }

    fn setting_name(&mut self) -> Result<String> {
        Ok(self.qualified_name()?.to_string().to_ascii_lowercase())
    }

    fn setting_or_all(&mut self) -> Result<Option<String>> {
        if self.eat("all") {
            return Ok(None);
        }
        match self.choose(SPELLED_SETTINGS) {
            Some(name) => Ok(Some(name.to_owned())),
            None => self.setting_name().map(Some),
        }
    }

    /// Whether the next word is the name of an ordinary `name = value`.
    fn sees_assignment(&self) -> bool {
        matches!(self.parser.token(1), Token::Eq | Token::Period) || self.parser.word(1) == "to"
    }

    fn set(&mut self) -> Result<Control> {
        let mut local = false;
        if !self.sees_assignment()
            && !matches!(self.parser.word(1), "authorization" | "characteristics")
        {
            local = self.choose(&[("local", true), ("session", false)]) == Some(true);
        }
        if !self.sees_assignment() {
            self.refuse(
                "SET",
                &[
                    "transaction snapshot",
                    "role",
                    "session authorization",
                    "xml option",
                    "catalog",
                ],
            )?;
            if self.eat("transaction") {
                return self.some_transaction_modes().map(Control::SetTransaction);
            }
            if self.eat("session characteristics") {
                self.require("as transaction")?;
                return self
                    .some_transaction_modes()
                    .map(Control::SetSessionCharacteristics);
            }
            let spelled = [
                ("time zone", "timezone"),
                ("names", "client_encoding"),
                ("schema", "search_path"),
            ];
            if let Some(name) = self.choose(&spelled) {
                let values = self.spelled_value(name)?.into_iter().collect();
                return Ok(Control::Set {
                    name: name.to_owned(),
                    values,
                    local,
                });
            }
        }
        let name = self.setting_name()?;
        self.refuse("SET ...", &["from current"])?;
        if !self.eat("to") {
            self.require_token(&Token::Eq)?;
        }
        let values = if self.eat("default") {
            Vec::new()
        } else {
            self.list(Self::scalar)?
        };
        Ok(Control::Set {
            name,
            values,
            local,
        })
    }

    /// `None` is the default.
    fn spelled_value(&mut self, setting: &str) -> Result<Option<String>> {
        if self.eat_any(&["default", "local"]) || (setting == "client_encoding" && self.at_end()) {
            return Ok(None);
        }
        if setting != "timezone" || !self.eat("interval") {
            return self.scalar().map(Some);
        }
        // An interval counts east of Greenwich, as a number of hours does.
        let offset = self.string().ok_or_else(|| self.unexpected())?;
        self.eat_any(&["hour to minute", "hour"]);
        let (hours, minutes) = offset
            .trim()
            .split_once(':')
            .unwrap_or((offset.trim(), "0"));
        match (hours.parse::<f64>(), minutes.parse::<u8>()) {
            (Ok(hours), Ok(minutes)) => Ok(Some(
                (hours + (f64::from(minutes) / 60.0).copysign(hours)).to_string(),
            )),
            _ => Err(self.unsupported("a time zone interval other than hours and minutes")),
        }
    }
}
