//! The saved form of a [`LossFold`]: one map, with the engine's keys beside the fold's own.
//!
//! Version 1 has no `version`, and lacks keys that have defaults.

use std::fmt;

use dz_sequence::Engine;
use dz_wire::SegmentId;
use serde::de::value::MapAccessDeserializer;
use serde::de::{DeserializeSeed, Error, IntoDeserializer, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::fold::LossFold;
use super::rows::Vantage;

const VERSION: u32 = 2;

#[derive(Serialize)]
struct Saved<'a> {
    version: u32,
    #[serde(flatten)]
    engine: &'a Engine,
    #[serde(flatten)]
    vantage: &'a Vantage,
    opened_slot: u64,
    last_segment: &'a Option<SegmentId>,
}

impl Serialize for LossFold {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let Self { engine, vantage, opened_slot, last_segment, .. } = self;
        Saved { version: VERSION, engine, vantage, opened_slot: *opened_slot, last_segment }
            .serialize(to)
    }
}

/// Takes the fold's own keys out of a map. `flatten` would hold all of it in memory twice.
struct EngineKeys<'a, M>(M, &'a mut LossFold);

impl<'de, M: MapAccess<'de>> MapAccess<'de> for EngineKeys<'_, M> {
    type Error = M::Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, M::Error> {
        let Self(map, fold) = self;
        while let Some(key) = map.next_key::<String>()? {
            match &*key {
                "version" => match map.next_value()? {
                    VERSION => {}
                    other => {
                        return Err(Error::custom(format!(
                            "it is state of version {other}, which a later release wrote"
                        )));
                    }
                },
                "evidence" => fold.vantage.evidence = map.next_value()?,
                "drop_scope" => fold.vantage.drop_scope = map.next_value()?,
                "totals" => fold.vantage.totals = map.next_value()?,
                "listening" => fold.vantage.listening = map.next_value()?,
                "joined" => fold.vantage.joined = map.next_value()?,
                "opened_slot" => fold.opened_slot = map.next_value()?,
                "last_segment" => fold.last_segment = map.next_value()?,
                _ => return seed.deserialize(key.into_deserializer()).map(Some),
            }
        }
        Ok(None)
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, M::Error> {
        self.0.next_value_seed(seed)
    }
}

struct FoldVisitor;

impl<'de> Visitor<'de> for FoldVisitor {
    type Value = LossFold;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a saved loss fold")
    }

    fn visit_map<M: MapAccess<'de>>(self, map: M) -> Result<LossFold, M::Error> {
        let mut fold = LossFold::default();
        fold.engine = Engine::deserialize(MapAccessDeserializer::new(EngineKeys(map, &mut fold)))?;
        Ok(fold)
    }
}

impl<'de> Deserialize<'de> for LossFold {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_map(FoldVisitor)
    }
}
