package grpckey_test

import (
	"context"
	"fmt"
	"log"
	"net"
	"os"

	"github.com/jackc/pgx/v5/pgxpool"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/semel/semel"
	"github.com/semel/semel/dedupe/grpckey"
)

func ExampleServer_Intercept() {
	pool, err := pgxpool.New(context.Background(), os.Getenv("DATABASE_URL"))
	if err != nil {
		log.Fatal(err)
	}
	keys, err := grpckey.New(grpckey.Config{
		Pool: pool,
		Name: "payments",
		// Only our own services can reach this address.
		Trust: func(context.Context) bool { return true },
	})
	if err != nil {
		log.Fatal(err)
	}
	listener, err := net.Listen("tcp", "127.0.0.1:9090")
	if err != nil {
		log.Fatal(err)
	}
	server := grpc.NewServer(grpc.ChainUnaryInterceptor(keys.Intercept))
	// Register the services here. Their handlers write in grpckey.Tx(ctx).
	log.Fatal(server.Serve(listener))
}

func ExampleClient_Intercept() {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	server := grpc.NewServer() // It has no services, so it refuses every call.
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()

	conn, err := grpc.NewClient(listener.Addr().String(),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithChainUnaryInterceptor(grpckey.Client{Propagate: true}.Intercept))
	if err != nil {
		log.Fatal(err)
	}
	defer conn.Close()

	ctx := semel.WithKey(context.Background(), "order-1") // A handler's context has its key already.
	err = conn.Invoke(grpckey.Child(ctx, "deposit"), "/shop.Payments/Charge", new(emptypb.Empty), new(emptypb.Empty))
	class, _ := semel.Classify(err)
	fmt.Println(status.Code(err), class == semel.ClassPermanent)
	// Output: Unimplemented true
}
