-- An inbox that purges in a worker's place raises the watermark itself.
UPDATE {schema}.task_consumers SET watermark = greatest(watermark, return_watermark);
ALTER TABLE {schema}.task_consumers DROP return_watermark;
