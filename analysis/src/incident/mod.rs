//! What settles an incident: rates, latencies, races between sites, and merging.
