"""Tables: dense operators with named, typed columns."""
