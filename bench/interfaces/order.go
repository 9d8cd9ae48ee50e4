package main

import (
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"strings"
	"time"

	"github.com/semel/semel"
)

// An order is the payload of one call, as a value and as JSON. No two are alike.
type order struct {
	document
	json []byte
}

// document has what JSON usually has: nesting, members in no order, decimals, times, and prose with escapes.
type document struct {
	ID      string    `json:"order_id"`
	Created time.Time `json:"created"`
	Lines   []line    `json:"lines"`
}

type line struct {
	SKU      string   `json:"sku"`
	Quantity int      `json:"quantity"`
	Price    price    `json:"price"`
	Weight   float64  `json:"weight_kg"`
	Gift     bool     `json:"gift"`
	Tags     []string `json:"tags"`
	Note     string   `json:"note"`
}

type price struct {
	Currency string `json:"currency"`
	Cents    int64  `json:"cents"`
}

var words = strings.Split("please,leave,the,parcel,at,a,side,door,if,nobody,answers,call,before,noon,replace,with,blue,one,"+
	"invoice,to,head,office,café,Zürich,東京,R&D,\"fragile\",thanks.\n,customer,asked,for,refund,of,last,month's,delivery", ",")

func prose(n int) (picked []string) {
	for range n {
		picked = append(picked, words[rand.N(len(words))])
	}
	return picked
}

// newOrder returns one whose JSON has size bytes, and less than a line more.
func newOrder(size int) *order {
	o := &order{document: document{ID: semel.NewKey(), Created: time.Now()}}
	for size > 0 {
		l := line{
			SKU: fmt.Sprintf("%016x", rand.Uint64()), Quantity: 1 + rand.N(20), Price: price{"EUR", rand.Int64N(100_000)},
			Weight: float64(rand.N(5000)) / 100, Gift: rand.N(4) == 0, Tags: prose(rand.N(4)), Note: strings.Join(prose(rand.N(40)), " "),
		}
		encoded, _ := json.Marshal(l) // These types always encode.
		o.Lines, size = append(o.Lines, l), size-len(encoded)
	}
	o.json, _ = json.Marshal(o.document)
	return o
}

func (o *order) context(ctx context.Context) context.Context { return semel.WithKey(ctx, o.ID) }

// check fails an answer that is not the order.
func (o *order) check(answer document, err error) error {
	if err == nil && (answer.ID != o.ID || len(answer.Lines) != len(o.Lines)) {
		return fmt.Errorf("order %s came back as %q, with %d of its %d lines", o.ID, answer.ID, len(answer.Lines), len(o.Lines))
	}
	return err
}

func (o *order) checkJSON(data []byte) error {
	var answer document
	err := json.Unmarshal(data, &answer)
	return o.check(answer, err)
}
