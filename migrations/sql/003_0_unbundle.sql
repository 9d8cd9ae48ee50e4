-- Each message of a bundle gets a row of its own, with the bundle's claim.
SELECT {schema}.unbundle(carrier) FROM {schema}.outbox_bundles;
DROP TRIGGER unbundle ON {schema}.outbox;
DROP FUNCTION {schema}.unbundle_carried(), {schema}.unbundle(uuid);
DROP VIEW {schema}.outbox_bundled;
DROP TABLE {schema}.outbox_bundles;
DROP TYPE {schema}.bundled_message;
ALTER TABLE {schema}.outbox DROP carries;
