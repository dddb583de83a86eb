package gateway_test

import (
	"log"
	"net/http"

	"github.com/idempotency/idempotency/ext/gateway"
)

// userKey is where the authentication middleware leaves the caller.
type userKey struct{}

func ExampleNewServeMux() {
	mux, err := gateway.NewServeMux(gateway.Config{
		ScopeEntry: "x-user-id",
		Scope: func(r *http.Request) string {
			user, _ := r.Context().Value(userKey{}).(string)
			return user
		},
	})
	if err != nil {
		log.Fatal(err)
	}
	// Register each service on mux with a gRPC connection, then serve it behind authentication.
	http.Handle("/v1/", mux)
}
