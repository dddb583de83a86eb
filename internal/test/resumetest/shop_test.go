package resumetest

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"path"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/test/bufconn"
	"google.golang.org/protobuf/proto"

	"github.com/idempotency/idempotency"
	pb "github.com/idempotency/idempotency/examples/checkout/checkoutv1"
)

const goodCard, declinedCard = "good", "declined"

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// cutStore is a server's connection to its store.
type cutStore struct {
	idempotency.Store
	cut atomic.Bool
}

var errCut = errors.New("no connection to the store")

func (s *cutStore) Get(ctx context.Context, name string) (idempotency.Entry, error) {
	if s.cut.Load() {
		return idempotency.Entry{}, errCut
	}
	return s.Store.Get(ctx, name)
}

func (s *cutStore) Swap(ctx context.Context, name string, old, value []byte, ttl time.Duration) (idempotency.Entry, bool, error) {
	if s.cut.Load() {
		return idempotency.Entry{}, false, errCut
	}
	return s.Store.Swap(ctx, name, old, value, ttl)
}

// newGuard returns a guard that is dropped at cleanup, with whatever it has yet to write.
func newGuard(t *testing.T, store idempotency.Store, options ...idempotency.Option) *idempotency.Guard {
	guard, err := idempotency.New(store, idempotency.GlobalScope(), append(slices.Clip(options), idempotency.WithLogger(slog.New(slog.DiscardHandler)))...)
	if err != nil {
		panic(err) // not Fatal: this also runs on a server's goroutine
	}
	t.Cleanup(func() { _ = guard.Shutdown(t.Context()) })
	return guard
}

// serve runs a gRPC server in memory, and connects to it with the client interceptor.
func serve(t *testing.T, register func(*grpc.Server), interceptors ...grpc.UnaryServerInterceptor) *grpc.ClientConn {
	listener, server := bufconn.Listen(16<<10), grpc.NewServer(grpc.ChainUnaryInterceptor(interceptors...), grpc.WaitForHandlers(true))
	register(server)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	conn, err := grpc.NewClient("passthrough:///memory", grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return listener.DialContext(ctx) }),
		grpc.WithChainUnaryInterceptor(idempotency.UnaryClientInterceptor()))
	must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// orderService serves PlaceOrder with a function.
type orderService struct {
	pb.UnimplementedOrderServiceServer
	place func(context.Context, *pb.PlaceOrderRequest) (*pb.Order, error)
}

func (s orderService) PlaceOrder(ctx context.Context, req *pb.PlaceOrderRequest) (*pb.Order, error) {
	return s.place(ctx, req)
}

func serveOrders(t *testing.T, place func(context.Context, *pb.PlaceOrderRequest) (*pb.Order, error), interceptors ...grpc.UnaryServerInterceptor) pb.OrderServiceClient {
	return pb.NewOrderServiceClient(serve(t, func(s *grpc.Server) { pb.RegisterOrderServiceServer(s, orderService{place: place}) }, interceptors...))
}

// ledger is the stock and the bank. Each run of a handler is one more effect.
type ledger struct {
	pb.UnimplementedStockServiceServer
	pb.UnimplementedBankServiceServer
	mu             sync.Mutex
	lastID         int
	holds, charges []string
	freedTwice     bool
}

func (l *ledger) add(to *[]string, kind string) string {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.lastID++
	*to = append(*to, fmt.Sprint(kind, l.lastID))
	return (*to)[len(*to)-1]
}

func (l *ledger) Reserve(context.Context, *pb.ReserveRequest) (*pb.Hold, error) {
	return &pb.Hold{Id: l.add(&l.holds, "hold-")}, nil
}

func (l *ledger) Unreserve(_ context.Context, req *pb.UnreserveRequest) (*pb.Hold, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.freedTwice = l.freedTwice || !slices.Contains(l.holds, req.GetHoldId())
	l.holds = slices.DeleteFunc(l.holds, func(id string) bool { return id == req.GetHoldId() })
	return new(pb.Hold), nil
}

func (l *ledger) Charge(_ context.Context, req *pb.ChargeRequest) (*pb.Receipt, error) {
	if req.GetCard() != goodCard {
		return nil, status.Error(codes.FailedPrecondition, "declined")
	}
	return &pb.Receipt{ChargeId: l.add(&l.charges, "charge-")}, nil
}

// check fails unless the ledger has the order's hold and charge and no others. A nil order has none.
func (l *ledger) check(order *pb.Order) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	var holds, charges []string
	if order != nil {
		holds, charges = []string{order.GetHoldId()}, []string{order.GetChargeId()}
	}
	if !slices.Equal(l.holds, holds) || !slices.Equal(l.charges, charges) || l.freedTwice {
		return fmt.Errorf("the order is {%v}, but the holds are %v and the charges %v (a hold was freed twice: %t)", order, l.holds, l.charges, l.freedTwice)
	}
	return nil
}

// shop is three guarded services, with a network between them that can fail.
type shop struct {
	ledger
	network
	orders pb.OrderServiceClient
	stock  pb.StockServiceClient
	bank   pb.BankServiceClient
	// bankStore is where the bank's guard keeps its records.
	bankStore cutStore
}

type handler func(*shop, context.Context, *pb.PlaceOrderRequest) (*pb.Order, error)

// setup describes a shop. Only handle is needed.
type setup struct {
	handle       handler
	store        idempotency.Store // of the order service
	orderOptions []idempotency.Option
	faults       map[int]fault
}

func openShop(t *testing.T, c setup) *shop {
	s := &shop{faults: c.faults, bankStore: cutStore{Store: idempotency.NewMemoryStore()}}
	if c.store == nil {
		c.store = idempotency.NewMemoryStore()
	}
	servers := &orderServers{start: func() *orderServer {
		store := &cutStore{Store: c.store}
		return &orderServer{store, newGuard(t, store, c.orderOptions...).UnaryServerInterceptor()}
	}}
	servers.current.Store(servers.start())
	s.crash = servers.crash
	// Each service has its own guard. They share a listener, which makes a shop cheap to open.
	guards := map[string]grpc.UnaryServerInterceptor{
		"/checkout.v1.OrderService": servers.intercept,
		"/checkout.v1.StockService": newGuard(t, idempotency.NewMemoryStore()).UnaryServerInterceptor(),
		"/checkout.v1.BankService":  newGuard(t, &s.bankStore).UnaryServerInterceptor(),
	}
	conn := serve(t, func(server *grpc.Server) {
		pb.RegisterStockServiceServer(server, &s.ledger)
		pb.RegisterBankServiceServer(server, &s.ledger)
		pb.RegisterOrderServiceServer(server, orderService{place: func(ctx context.Context, req *pb.PlaceOrderRequest) (*pb.Order, error) {
			return c.handle(s, ctx, req)
		}})
	}, s.intercept, func(ctx context.Context, req any, info *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
		return guards[path.Dir(info.FullMethod)](ctx, req, info, next)
	})
	s.orders, s.stock, s.bank = pb.NewOrderServiceClient(conn), pb.NewStockServiceClient(conn), pb.NewBankServiceClient(conn)
	return s
}

// orderServers stands behind one address, and replaces a server that crashes.
type orderServers struct {
	start   func() *orderServer
	current atomic.Pointer[orderServer]
}

type orderServer struct {
	store *cutStore
	guard grpc.UnaryServerInterceptor
}

// crash lets the current server record nothing more, and so begin no more steps.
func (s *orderServers) crash() { s.current.Swap(s.start()).store.cut.Store(true) }

func (s *orderServers) intercept(ctx context.Context, req any, info *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
	server := s.current.Load()
	response, err := server.guard(ctx, req, info, next)
	if server.store.cut.Load() {
		return nil, errNoAnswer
	}
	return response, err
}

func (s *shop) place(ctx context.Context, card string) (*pb.Order, error) {
	return s.orders.PlaceOrder(ctx, &pb.PlaceOrderRequest{Sku: "book", Card: card}, idempotency.UseKey("cart-1"), idempotency.AskReplay())
}

func isDecline(err error) bool {
	return status.Code(err) == codes.FailedPrecondition && !idempotency.IsUnfinished(err)
}

// checkOut is a customer who retries under one key, and takes the next card after
// a decline. The last card must be good. It checks the ledger at each final answer.
func (s *shop) checkOut(ctx context.Context, cards ...string) error {
	for _, card := range cards {
		order, err := s.place(ctx, card)
		for attempts := 1; err != nil && !isDecline(err) && attempts < 20; attempts++ {
			time.Sleep(100 * time.Millisecond)
			order, err = s.place(ctx, card)
		}
		if card == goodCard && err != nil || card != goodCard && !isDecline(err) {
			return fmt.Errorf("the %s card ends with {%v} and the error: %w", card, order, err)
		}
		if err := s.check(order); err != nil {
			return err
		}
		if order != nil {
			s.heal()
			if again, err := s.place(ctx, card); !proto.Equal(again, order) {
				return errors.Join(fmt.Errorf("a duplicate of {%v} gets {%v}", order, again), err)
			}
			return s.check(order)
		}
	}
	return errors.New("no card is good")
}
