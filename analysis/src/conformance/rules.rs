//! Every rule: its id, severity, feeds, what it needs, where the spec states it, and its meaning.
//!
//! To add one, give it a line here, call `check` where its evidence passes by, give it a case in
//! `tests/conformance/breaches.rs`, and raise [`RULE_SET_VERSION`].

use dz_wire::{Feed, PortRole};
use serde::{Deserialize, Serialize};
use strum::{Display, EnumCount, EnumIter, IntoEnumIterator, IntoStaticStr};

use super::options::Options;

/// Changes whenever the same traffic could be judged differently, or the saved state changes form.
pub const RULE_SET_VERSION: &str = "dz-recorder/2";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Display, IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Severity {
    Must,
    Should,
    Info,
}

/// What a rule cannot run without.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    Port(PortRole),
    Heartbeat,
    ManifestCadence,
    DefinitionCycle,
}

impl Need {
    /// The option that supplies it, unless `options` has that or the need is for traffic.
    pub fn unset_option(self, options: &Options) -> Option<&'static str> {
        let (value, name) = match self {
            Self::Port(_) => return None,
            Self::Heartbeat => (options.heartbeat_ns, "expect-heartbeat"),
            Self::ManifestCadence => (options.manifest_cadence_ns, "expect-manifest-cadence"),
            Self::DefinitionCycle => (options.definition_cycle_ns, "expect-definition-cycle"),
        };
        value.is_none().then_some(name)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct RuleSpec {
    pub id: &'static str,
    pub severity: Severity,
    /// Empty for every feed.
    pub feeds: &'static [Feed],
    pub needs: &'static [Need],
    /// A heading of the feed's spec, or of the supplement that it names.
    pub section: &'static str,
    /// What holds when the rule does.
    pub meaning: &'static str,
}

impl RuleSpec {
    pub fn applies_to(&self, feed: Feed) -> bool {
        self.feeds.is_empty() || self.feeds.contains(&feed)
    }

    pub fn feed_names(&self) -> impl Iterator<Item = &'static str> {
        Feed::iter().filter(|it| *it != Feed::Synthetic && self.applies_to(*it)).map(Into::into)
    }
}

const ALL: &[Feed] = &[];
const TOB: &[Feed] = &[Feed::TopOfBook];
const MID: &[Feed] = &[Feed::Midpoint];
const MBO: &[Feed] = &[Feed::MarketByOrder];
const MBP: &[Feed] = &[Feed::MarketByPrice];
const STRIKES: &[Feed] = &[Feed::TopOfBook, Feed::MarketByPrice];
const DEPTH: &[Feed] = &[Feed::MarketByOrder, Feed::MarketByPrice];

const MKT: Need = Need::Port(PortRole::Mktdata);
const REF: Need = Need::Port(PortRole::Refdata);
const SNAP: Need = Need::Port(PortRole::Snapshot);
const H: Need = Need::Heartbeat;
const M: Need = Need::ManifestCadence;
const D: Need = Need::DefinitionCycle;

macro_rules! rules {
    ($($name:ident $id:literal $severity:ident $feeds:ident [$($need:ident)*] $section:literal $meaning:literal)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, EnumCount, EnumIter)]
        pub enum Rule {
            $(#[doc = $meaning] $name),*
        }

        const SPECS: [RuleSpec; Rule::COUNT] = [$(RuleSpec {
            id: $id,
            severity: Severity::$severity,
            feeds: $feeds,
            needs: &[$($need),*],
            section: $section,
            meaning: $meaning,
        }),*];
    };
}

impl Rule {
    pub fn spec(self) -> &'static RuleSpec {
        &SPECS[self as usize]
    }

    /// Whether an instrument that was delisted and listed again unseen would seem to break it.
    pub(super) fn assumes_one_listing(self) -> bool {
        use Rule::*;
        let of_counters =
            [CounterRestart, LevelCounterRestart, DivergentDelta, SnapshotCounter, SnapshotIdOrder];
        let of_orders = [
            DanglingFill,
            DanglingCancel,
            DuplicateAdd,
            AfterRemoval,
            AggressorSide,
            OrderSource,
            Overfill,
            FullFillFlag,
            BatchAtomicity,
        ];
        of_counters.contains(&self)
            || of_orders.contains(&self)
            || matches!(self, OrdersAudit | LevelsAudit)
    }
}

rules! {
    Magic "FRAME.MAGIC_MISMATCH" Must ALL [] "Frame Header"
        "The magic is that of the port's feed"
    Schema "FRAME.SCHEMA_VERSION" Info ALL [] "Frame Header"
        "The schema version is one that the feed has had"
    SchemaSuperseded "FRAME.SCHEMA_VERSION_SUPERSEDED" Info ALL [] "Versioning and Forward Compatibility"
        "Counts datagrams of a schema version that is no longer the feed's current one"
    MessageCount "FRAME.MSG_COUNT_RANGE" Must ALL [] "Frame Header"
        "The header counts the messages that follow, and there is at least one"
    DatagramLength "FRAME.LENGTH_CONSISTENCY" Must ALL [] "Transport Framing"
        "The stated length is the datagram's, from 24 to 1,232 bytes, and the messages fill it"
    MessageLength "MSG.LENGTH_PER_TYPE" Must ALL [] "Message Types"
        "A message has all of its type's fields; more may be appended"
    Placement "MSG.WRONG_PORT_PLACEMENT" Must ALL [] "Message Types"
        "A message is on the port for its type"
    UnknownType "MSG.UNKNOWN_TYPE_SKIPPED" Info ALL [] "Message Types"
        "Counts messages of types that the feed does not have"
    HeartbeatChannel "HEARTBEAT.CHANNEL_ID_MATCH" Should ALL [MKT] "Heartbeat"
        "A heartbeat names its datagram's channel"
    DivergentDatagram "FRAME.SEQ_DUP_DIVERGENT" Must ALL [] "Frame Header"
        "Datagrams with one sequence number are the same"
    SendTime "FRAME.SEND_TS_MONOTONIC" Info ALL [] "Frame Header"
        "Send times do not fall as sequence numbers rise"
    HeartbeatCadence "HEARTBEAT.CADENCE" Info ALL [MKT H] "Heartbeat"
        "The mktdata port is never silent for longer than the heartbeat interval"
    SequenceRestart "FRAME.SEQ_RESET_GAP" Must ALL [] "Frame Header"
        "Sequence numbers go down only with a new Reset Count"

    ManifestCadence "REFDATA.MANIFEST_CADENCE" Must ALL [REF M] "Reference data: Publisher Behavior"
        "Summaries are no further apart than the manifest cadence"
    CycleCoverage "REFDATA.DEFINITION_CYCLE_COVERAGE" Must ALL [REF D] "Reference data: Publisher Behavior"
        "Each definition cycle repeats every listed instrument"
    DefinitionCount "REFDATA.COUNT_VS_DISTINCT_DEFS" Must ALL [REF] "Reference data: ManifestSummary Message"
        "No more instruments are defined than the summary counts"
    SetChange "REFDATA.SET_CHANGE_NO_SEQ_BUMP" Must ALL [REF] "Reference data: Publisher Behavior"
        "No instrument joins a complete set under the same Manifest Seq"
    CountChange "REFDATA.COUNT_CHANGE_NO_SEQ_BUMP" Must ALL [REF] "Reference data: Publisher Behavior"
        "The instrument count changes only with the Manifest Seq"
    DefinitionTag "REFDATA.STALE_SEQ_TAG_AFTER_BUMP" Must ALL [REF] "Reference data: Publisher Behavior"
        "A definition carries the current Manifest Seq"
    ValidWhileServing "REFDATA.VALID_FLAG_WHILE_SERVING" Must ALL [REF] "Reference data: Publisher Behavior"
        "Once the set is complete, Valid falls to 0 only as the channel stops"
    ReachesReady "REFDATA.NEVER_REACHES_READY" Must ALL [REF M D] "Reference data: Cold-Start Latency"
        "The set is complete within one manifest cadence and one definition cycle"
    DefinitionBurst "REFDATA.NO_BURST_DEFINITIONS" Should ALL [REF D] "Reference data: Publisher Behavior"
        "A cycle's definitions are not all sent at one instant"
    ManifestRegress "REFDATA.SEQ_MONOTONIC_NO_REGRESS" Should ALL [REF] "Reference data: Modular Ordering for Manifest Seq"
        "The Manifest Seq does not go down"
    ManifestStep "REFDATA.SEQ_BUMP_NOT_BY_ONE" Should ALL [REF] "Reference data: Publisher Behavior"
        "The Manifest Seq rises by 1 at a time"
    ManifestNonzero "REFDATA.MANIFEST_SEQ_NONZERO_WHEN_VALID" Should ALL [REF] "Reference data: ManifestSummary Message"
        "A valid summary counts an instrument, and has Manifest Seq 0 only by wrapping"
    ManifestState "MANIFEST.STATE_MACHINE" Should ALL [REF] "Reference data: ManifestSummary Message"
        "Valid is 0 or 1, and the count does not fall to 0 under one Manifest Seq"
    ServesWhileInvalid "RECORDER.VALID_ZERO_WHILE_SERVING" Should ALL [REF MKT] "Reference data: Publisher Behavior"
        "A channel that goes on sending market data does not go on saying Valid 0"

    StrikeFollows "STRIKE.FOLLOWS_DEFINITION" Must STRIKES [REF] "Reference data: StrikeInterval Publisher Behavior"
        "A strike comes directly after its instrument's definition, in the same datagram"
    StrikeFields "STRIKE.FIELDS" Must STRIKES [REF] "Reference data: Bound Flags"
        "A strike has nothing reserved, nothing of an absent bound, no Fixing Time while pending, and its definition's source id"
    StrikeNotEmpty "STRIKE.INTERVAL_NOT_EMPTY" Must STRIKES [REF] "Reference data: Bound Flags"
        "Some value lies within a strike's two bounds"
    StrikePresence "STRIKE.PRESENCE_STABLE" Must STRIKES [REF] "Reference data: StrikeInterval Publisher Behavior"
        "An instrument's definitions all carry a strike, or none does"
    StrikeStaysFixed "STRIKE.FIXED_STAYS_FIXED" Must STRIKES [REF] "Reference data: StrikeInterval Publisher Behavior"
        "A fixed strike does not go back to pending"

    ResetAnchor "RESET.ANCHOR_SEQ_IS_CURRENT_FRAME" Must DEPTH [MKT] "Inconsistency Detection and Per-Instrument Reset"
        "An instrument reset is anchored at its own datagram"
    ReservedType "MSG.RESERVED_TYPE_0X03_0X05" Should MBO [] "Message Types"
        "Types 3 and 5 are not sent"
    ReservedBits "RESERVED.FIELD_BITS_ZERO" Should MBO [MKT] "Order Flags, Exec Flags"
        "An add's flag bits 5 to 7, and a fill's 2 to 7, are 0"
    Side "FIELD.SIDE_ENUM" Should MBO [MKT] "OrderAdd"
        "An add's side is 0 or 1"
    Aggressor "FIELD.AGGRESSOR_SIDE_ENUM" Info MBO [MKT] "OrderExecute, Trade"
        "A fill's or a trade's aggressor is 0, 1 or 2"
    AddQuantity "FIELD.QTY_POSITIVE" Should MBO [MKT] "OrderAdd"
        "An add has a quantity"
    SnapshotOrderFields "SNAP.ORDER_STRUCT_VALID" Should MBO [SNAP] "SnapshotOrder"
        "A snapshot's order has a side, a quantity and no reserved flag"
    Density "DELTA.PERINSTR_DENSITY" Must MBO [MKT] "Per-Instrument Delta Sequence"
        "An instrument's counter rises by 1 with each delta"
    FirstValue "DELTA.PERINSTR_FIRST_VALUE" Should MBO [MKT] "Per-Instrument Delta Sequence"
        "An instrument's counter opens each era at 1"
    CounterRestart "DELTA.PERINSTR_NO_SNAPSHOT_RESET" Must MBO [MKT] "Per-Instrument Delta Sequence"
        "An instrument's counter returns to 1 only in a new era"
    DivergentDelta "DELTA.PERINSTR_DUP_DIVERGENT" Must MBO [MKT] "Per-Instrument Delta Sequence"
        "Deltas with one counter value are the same"
    CounterWrap "DELTA.PERINSTR_WRAP_BEFORE_RESET" Info MBO [MKT] "Per-Instrument Delta Sequence"
        "An instrument's counter does not overflow within an era"
    EraStart "FRAME.MKTDATA_SEQ_START" Should MBO [MKT] "Per-Port Channel Sequence"
        "A new era's mktdata numbers start at 0"
    BatchOrder "BATCH.ID_MONOTONIC" Should MBO [MKT] "BatchBoundary"
        "Batch ids do not go down within an era"
    DanglingFill "REF.EXEC_DANGLING_ORDER" Must MBO [MKT] "OrderExecute"
        "A fill is of an order that was added"
    DanglingCancel "REF.CANCEL_DANGLING_ORDER" Must MBO [MKT] "OrderCancel"
        "A cancel is of an order that was added"
    DuplicateAdd "REF.DUPLICATE_LIVE_ORDERADD" Must MBO [MKT] "OrderAdd"
        "An add does not take the id of a resting order"
    AfterRemoval "REF.OPERATION_AFTER_REMOVAL" Must MBO [MKT] "OrderCancel, OrderExecute"
        "An order that has gone is not filled or cancelled"
    AggressorSide "REF.SIDE_PRICE_CONSISTENCY" Should MBO [MKT] "OrderExecute"
        "The aggressor is opposite the resting order"
    OrderSource "FIELD.SOURCE_ID_CONSISTENCY" Info MBO [MKT] "OrderCancel, OrderExecute"
        "A fill or a cancel has the source id of its add"
    TradeGrouping "TRADE.EXEC_GROUPING" Info MBO [MKT] "Trade"
        "A trade with an id has a fill with that id, before it or in its datagram"
    Overfill "REF.EXEC_OVERFILL" Must MBO [MKT] "OrderExecute"
        "A fill takes no more than rests, unless the order is hidden"
    FullFillFlag "REF.FULLFILL_FLAG_DISAGREEMENT" Must MBO [MKT] "Exec Flags"
        "A fill is marked full just when nothing is left, unless the order is hidden"
    BatchAtomicity "BATCH.ATOMICITY_CONSISTENCY" Should MBO [MKT] "BatchBoundary"
        "An order that was emptied has gone when its batch closes"
    AddPriceBound "FIELD.ORDERADD_PRICE_BOUND" Should MBO [MKT REF] "InstrumentDefinition"
        "An add on a bounded instrument has no negative price"
    FillPriceBound "REF.EXEC_PRICE_BOUND" Should MBO [MKT REF] "InstrumentDefinition"
        "A fill on a bounded instrument has no negative price"
    SnapshotPriceBound "SNAP.ORDER_PRICE_BOUND" Should MBO [SNAP REF] "InstrumentDefinition"
        "A snapshot's order on a bounded instrument has no negative price"
    Grouping "SNAP.BEGIN_ORDER_END_GROUPING" Must MBO [SNAP] "SnapshotBegin"
        "A snapshot has a begin and an end, and no other begins inside it"
    GroupTotal "SNAP.TOTAL_ORDERS_COUNT_MATCH" Must MBO [SNAP] "SnapshotBegin"
        "A snapshot has as many orders as it announces"
    GroupEnd "SNAP.END_FIELDS_MATCH_BEGIN" Must MBO [SNAP] "SnapshotEnd"
        "An end names its begin's instrument, anchor and id"
    GroupTag "SNAP.ORDER_SNAPSHOT_ID_MATCH" Must MBO [SNAP] "SnapshotOrder"
        "An order carries its snapshot's id"
    GroupDuplicate "SNAP.SNAPSHOT_ORDER_NO_DUP_ORDER_ID" Must MBO [SNAP] "SnapshotOrder"
        "A snapshot lists each order once"
    EmptyGroup "SNAP.EMPTY_BOOK_WELL_FORMED" Info MBO [SNAP] "SnapshotBegin"
        "A snapshot that is announced as empty has no order"
    AnchorExists "SNAP.ANCHOR_IS_MKTDATA_SEQ" Must MBO [SNAP MKT] "Snapshot Anchor Seq"
        "An anchor is a number that mktdata had reached"
    AnchorOrder "SNAP.ANCHOR_MONOTONIC_PER_INSTRUMENT" Should MBO [SNAP] "Snapshot Anchor Seq"
        "An instrument's anchors do not go down"
    SnapshotIdOrder "SNAP.SNAPSHOT_ID_MONOTONIC" Should MBO [SNAP] "SnapshotBegin"
        "An instrument's snapshot ids rise"
    SnapshotCounter "SNAP.LAST_INSTRUMENT_SEQ_CONSISTENT_WITH_DELTAS" Must MBO [SNAP MKT] "SnapshotBegin"
        "A snapshot's counter is that of the instrument's last delta up to its anchor"
    RepeatSnapshot "SNAP.ANCHOR_LE_OR_GT_LAST_APPLIED_HANDLING" Info MBO [SNAP] "Snapshot while ready"
        "Counts snapshots of instruments that have had one"
    RoundRobin "SNAP.ROUND_ROBIN_COVERS_MANIFEST" Should MBO [SNAP REF MKT] "Snapshot Stream"
        "No listed instrument is left out of two rotations running"
    OrdersAudit "SNAP.RECONSTRUCTED_BOOK_MATCHES_SNAPSHOT" Must MBO [SNAP MKT] "Snapshot Anchor Seq"
        "The previous snapshot and the deltas since give this snapshot's orders"
    RecoveryFollows "RESET.SNAPSHOT_FOLLOWS" Must MBO [SNAP MKT] "Inconsistency Detection and Per-Instrument Reset"
        "After an instrument reset, its snapshot comes before its deltas"
    RecoveryAnchor "RESET.RECOVERY_SNAPSHOT_ANCHOR_MATCHES_RESET" Must MBO [SNAP MKT] "InstrumentReset"
        "That snapshot has the anchor that the reset named"
    RecoveryCounter "RESET.NO_DANGLING_DELTAS_AT_OR_BELOW_ANCHOR" Must MBO [SNAP MKT] "Instrument Reset"
        "The next delta continues that snapshot's counter"

    QuoteLength "TOB.QUOTE.STRUCT_LEN_TYPE" Must TOB [MKT] "Quote"
        "A quote has all of its 60 bytes"
    GonePrice "TOB.QUOTE.GONE_VS_ZERO_PRICE" Must TOB [MKT] "Quote"
        "A side that is gone has price 0"
    Crossed "TOB.QUOTE.CROSSED_LOCKED" Info TOB [MKT] "Quote"
        "The bid is below the ask, unless one is gone"
    UpdateFlags "TOB.QUOTE.UPDATE_FLAGS_COHERENCE" Should TOB [MKT] "Quote"
        "A quote marks a side as updated or gone"
    QuoteSource "TOB.QUOTE.SOURCE_ID_REGISTRY" Must TOB [MKT] "Source ID registry: Reserved Ranges"
        "A quote's source id is in the permitted ranges"
    SourceCount "TOB.QUOTE.SOURCE_COUNT" Info TOB [MKT] "Quote"
        "Counts live sides that give no source count"
    Listed "TOB.QUOTE.REFDATA_KNOWN" Should TOB [MKT REF] "Reference data: Subscriber Algorithm"
        "A quote or a trade is of an instrument in the complete set"
    TradeFields "TOB.TRADE.FIELDS" Must TOB [MKT] "Trade"
        "A trade has an aggressor from 0 to 2, no flag above bit 2, and a permitted source id"

    MidpointLength "MID.STRUCT_LEN_TYPE" Must MID [MKT] "Midpoint"
        "A midpoint has all of its schema's fields"
    MethodRange "MID.METHOD_RANGE" Info MID [MKT] "Method Values"
        "Counts methods that the schema does not name"
    QualityFlags "MID.QUALITY_FLAGS" Should MID [MKT] "Quality Flag Semantics"
        "Quality bits 4 to 7 are 0"
    ComputeTime "MID.TIMESTAMP_ORDERING" Should MID [MKT] "Three Timestamps"
        "A midpoint is not computed before its book"
    DefaultMethod "MID.METHOD0_REQUIRES_DEFAULT" Must MID [MKT REF] "Method Values"
        "Method 0 is used only where the definition has a default"
    MidpointBound "MID.PRICE_BOUND" Must MID [MKT REF] "InstrumentDefinition"
        "A bounded instrument has no negative midpoint"
    MethodStated "MID.METHOD_NONZERO" Must MID [MKT] "Method Values"
        "From schema 3, the method is not 0"
    WindowFields "MID.WINDOW_FIELDS" Must MID [MKT] "Window"
        "A VWAP has a window, and any other method has no window and no volume"
    EmptyWindow "MID.EMPTY_WINDOW_SYNTHETIC" Must MID [MKT] "Window"
        "A VWAP with no volume is flagged as synthetic"
    TradeMethodFlags "MID.TRADE_METHOD_FLAGS" Must MID [MKT] "Quality Flag Semantics"
        "From schema 3, a price from trades is not flagged as one-sided or crossed"
    MidpointSource "MID.SOURCE_ID_MATCHES_DEFINITION" Must MID [MKT REF] "Midpoint"
        "From schema 3, a midpoint has its definition's source id"

    SnapshotFlag "MSG.SNAPSHOT_FLAG_MATCHES_PORT" Must MBP [] "Application Message Header"
        "Flag bit 0 is set on the snapshot port, and only there"
    LevelDensity "MBP.DELTA.PERINSTR_DENSITY" Must MBP [MKT] "Per-Instrument Delta Sequence"
        "An instrument's counter rises by 1 with each level update or clear"
    LevelCounterRestart "MBP.DELTA.PERINSTR_NO_SNAPSHOT_RESET" Must MBP [MKT] "Per-Instrument Delta Sequence"
        "That counter returns to 1 only in a new era"
    AbsoluteApply "MBP.DELTA.ABSOLUTE_APPLY" Must MBP [MKT] "Absolute Apply Semantics, BookClear"
        "Quantity 0 and Delete go together, and a clear from a price names one side"
    LevelGrouping "MBP.SNAP.GROUP_STRUCTURE" Must MBP [SNAP] "Snapshot Stream"
        "A snapshot is a begin, the announced number of distinct levels with quantities, and a matching end"
    LevelsAudit "MBP.SNAP.RECONSTRUCTED_BOOK_MATCHES_SNAPSHOT" Must MBP [SNAP MKT] "Snapshot Anchor Seq"
        "The previous snapshot and the deltas since give this snapshot's levels and counter"
}
