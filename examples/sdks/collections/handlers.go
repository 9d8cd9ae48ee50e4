package main

import (
	"context"
	"encoding/json"
	"fmt"
	"log"

	"github.com/cloudwego/eino/components/model"
	"github.com/jackc/pgx/v5"
	"gorm.io/driver/postgres"
	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/eino"
	"github.com/semel/semel/sqltx"
)

const (
	findSubject     = "tasks.collections.find"
	collectSubject  = "tasks.collections.collect"
	approvalSubject = "tasks.collections.approval"
)

const tables = `
CREATE TABLE IF NOT EXISTS invoices (id int PRIMARY KEY, cents int NOT NULL, status text NOT NULL DEFAULT 'overdue');
CREATE TABLE IF NOT EXISTS notes (id serial PRIMARY KEY, invoice_id int, text text);`

// Invoice is overdue, then collecting, and at last paid or unpaid.
type Invoice struct {
	ID     int    `json:"id"`
	Cents  int    `json:"cents"`
	Status string `json:"status"`
}

// Note is a remark on an invoice.
type Note struct {
	ID        int
	InvoiceID int
	Text      string
}

// open returns GORM in a transaction of Semel's.
func open(ctx context.Context, tx pgx.Tx) (*gorm.DB, error) {
	db, err := gorm.Open(postgres.New(postgres.Config{Conn: sqltx.DB(tx)}))
	if err != nil {
		return nil, err
	}
	return db.WithContext(ctx), nil
}

func handle(w *consumer.Worker, chat model.BaseChatModel, outside providers) {
	consumer.Handle(w, findSubject, findOverdue)
	consumer.Handle(w, approvalSubject, tellStaff)
	consumer.HandleLong(w, collectSubject, func(ctx context.Context, task *consumer.LongTask[Invoice]) (string, error) {
		agent, err := newAgent(ctx, chat, outside) // Eino's runs of one agent share memory.
		if err != nil {
			return "", err
		}
		query, _ := json.Marshal(task.Data)
		status, err := ask(ctx, agent, string(query))
		if err != nil {
			return "", err
		}
		tx, err := task.Tx(ctx)
		if err != nil {
			return "", err
		}
		db, err := open(ctx, tx)
		if err != nil {
			return "", err
		}
		log.Printf("invoice %d is %s", task.Data.ID, status)
		return status, db.Model(&task.Data).Update("status", status).Error
	})
}

// findOverdue takes a tick of the schedule, and starts a task for each of up to 1,000 invoices.
func findOverdue(ctx context.Context, tx pgx.Tx, task *consumer.Task[struct{}]) (int, error) {
	db, err := open(ctx, tx)
	if err != nil {
		return 0, err
	}
	var found []Invoice
	overdue := db.Model(&Invoice{}).Select("id").Where("status = 'overdue'").Limit(1000)
	err = db.Model(&found).Clauses(clause.Returning{}).Where("id IN (?)", overdue).Update("status", "collecting").Error
	for _, invoice := range found {
		task.Emit(fmt.Sprint("invoice-", invoice.ID), collectSubject, invoice)
	}
	return len(found), err
}

func tellStaff(_ context.Context, _ pgx.Tx, task *consumer.Task[eino.Request]) (struct{}, error) {
	r := task.Data
	log.Printf("%s %s waits for:\n\tsemel signal %s %s '{\"approved\":true}'", r.Tool, r.Arguments, r.Key, r.Signal)
	return struct{}{}, nil
}
