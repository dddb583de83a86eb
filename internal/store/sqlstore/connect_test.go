package sqlstore_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"

	"connectrpc.com/connect"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/idempotency/idempotency/ext/connectidem"
	"github.com/idempotency/idempotency/ext/mysqlstore"
	"github.com/idempotency/idempotency/internal/test/testpb"
	pb "github.com/idempotency/idempotency/proto/idempotency/v1"
)

func TestConnectCallerGetsTheCommittedResponse(t *testing.T) {
	t.Parallel()
	type response = connect.Response[testpb.Response]
	const method = testpb.Shop_Guarded_FullMethodName
	s := newSite(t, "mysql")
	store := mysqlstore.New(s.admin)
	server := httptest.NewServer(connect.NewUnaryHandler(method, func(ctx context.Context, _ *connect.Request[testpb.Request]) (*response, error) {
		_, err := store.Transact(ctx, s.admin, func(mysqlstore.Tx) (*response, error) {
			return connect.NewResponse(&testpb.Response{Run: 7}), nil
		})
		return nil, errors.Join(err, errors.New("after the commit"))
	}, connect.WithInterceptors(connectidem.NewServerInterceptor(newGuard(t, store, transactional(new(pb.MethodRules)))))))
	defer server.Close()
	request := connect.NewRequest(new(testpb.Request))
	request.Header().Set("Idempotency-Key", "k")
	request.Header().Set("Idempotency-Replay", "true")
	for range 2 {
		got, err := connect.NewClient[testpb.Request, testpb.Response](server.Client(), server.URL+method).CallUnary(t.Context(), request)
		if err != nil || got.Msg.GetRun() != 7 {
			t.Errorf("got %v, %v", got, err)
		}
	}
}

func TestConnectHeadersAreCommittedWithTheResponse(t *testing.T) {
	t.Parallel()
	type response = connect.Response[testpb.Response]
	const method = testpb.Shop_Guarded_FullMethodName
	s := newSite(t, "mysql")
	store := mysqlstore.New(s.admin)
	recovering := connect.WithRecover(func(context.Context, connect.Spec, http.Header, any) error { return errors.New("recovered") })
	server := httptest.NewServer(connect.NewUnaryHandler(method, func(ctx context.Context, r *connect.Request[testpb.Request]) (*response, error) {
		answer, err := store.Transact(ctx, s.admin, func(mysqlstore.Tx) (*response, error) {
			answer := connect.NewResponse(new(testpb.Response))
			info, _ := connect.CallInfoForHandlerContext(ctx)
			info.ResponseHeader().Set("Info", "header")
			info.ResponseTrailer().Set("Info", "trailer")
			answer.Header().Set("Response", "header")
			answer.Trailer().Set("Response", "trailer")
			answer.Header().Set("Idempotency-Replayed", "downstream")
			return answer, errors.Join(grpc.SetHeader(ctx, metadata.Pairs("set", "header")), grpc.SetTrailer(ctx, metadata.Pairs("set", "trailer")))
		})
		switch r.Msg.GetItem() {
		case "fails":
			return nil, errors.New("after the commit")
		case "panics":
			panic("after the commit")
		}
		return answer, err
	}, recovering, connect.WithInterceptors(connectidem.NewServerInterceptor(newGuard(t, store, transactional(new(pb.MethodRules)))))))
	defer server.Close()
	for _, ending := range []string{"returns", "fails", "panics"} {
		request := connect.NewRequest(&testpb.Request{Item: ending})
		request.Header().Set("Idempotency-Key", ending)
		request.Header().Set("Idempotency-Replay", "true")
		for i, replayed := range []string{"[]", "[true]"} {
			got, err := connect.NewClient[testpb.Request, testpb.Response](server.Client(), server.URL+method).CallUnary(t.Context(), request)
			if wantErr := ending == "panics" && i == 0; (err != nil) != wantErr {
				t.Fatalf("%s, call %d: got the error %v", ending, i, err)
			} else if wantErr {
				continue
			}
			for _, name := range []string{"Set", "Info", "Response"} {
				if values := fmt.Sprint(got.Header().Values(name), got.Trailer().Values(name)); values != "[header] [trailer]" {
					t.Errorf("%s, call %d: %s is %s", ending, i, name, values)
				}
			}
			if values := fmt.Sprint(got.Header().Values("Idempotency-Replayed")); values != replayed {
				t.Errorf("%s, call %d: Idempotency-Replayed is %s", ending, i, values)
			}
		}
	}
}
