-- Set while a task that has a Semel-Expires has not begun.
ALTER TABLE {schema}.task_pending ADD may_expire boolean NOT NULL DEFAULT false;
