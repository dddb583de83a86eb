package gormrecipe

import (
	"context"
	"database/sql"
	"net"
	"os"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"gorm.io/driver/mysql"
	"gorm.io/driver/postgres"
	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/ext/mysqlstore"
	"github.com/idempotency/idempotency/ext/pgstore"
	"github.com/idempotency/idempotency/internal/test/testmysql"
	pb "github.com/idempotency/idempotency/internal/test/testpb"
	"github.com/idempotency/idempotency/internal/test/testpostgres"
	idempotencyv1 "github.com/idempotency/idempotency/proto/idempotency/v1"
)

type Order struct{ ID int64 }

type (
	work    func(*gorm.DB) (*pb.Response, error)
	handler func(ctx context.Context, placeOrder work) (*pb.Response, error)
)

func TestMySQL(t *testing.T) {
	db, pool := open(t, mysql.Open(testmysql.Start(t)))
	records := mysqlstore.New(pool)
	must(t, records.Migrate(t.Context()))
	check(t, db, records, func(ctx context.Context, placeOrder work) (*pb.Response, error) {
		return records.Transact(ctx, pool, func(tx mysqlstore.Tx) (*pb.Response, error) {
			session := db.Session(&gorm.Session{Context: ctx, NewDB: true})
			session.Statement.ConnPool = tx
			return placeOrder(session)
		})
	})
}

func TestPostgres(t *testing.T) {
	db, pool := open(t, postgres.Open(testpostgres.Start(t)))
	records := pgstore.NewSQL(pool)
	must(t, records.Migrate(t.Context()))
	t.Run("TransactSQL", func(t *testing.T) {
		check(t, db, records, func(ctx context.Context, placeOrder work) (*pb.Response, error) {
			return records.TransactSQL(ctx, pool, func(tx pgstore.SQLTx) (*pb.Response, error) {
				session := db.Session(&gorm.Session{Context: ctx, NewDB: true})
				session.Statement.ConnPool = tx
				return placeOrder(session)
			})
		})
	})
	// GORM's own commit comes second and fails, so this handler returns sql.ErrTxDone.
	t.Run("CommitSQL inside Transaction", func(t *testing.T) {
		check(t, db, records, func(ctx context.Context, placeOrder work) (response *pb.Response, err error) {
			err = db.WithContext(ctx).Transaction(func(tx *gorm.DB) error {
				if response, err = placeOrder(tx); err != nil {
					return err
				}
				return records.CommitSQL(ctx, tx.Statement.ConnPool.(*sql.Tx), response)
			})
			if err != nil {
				return nil, err
			}
			return response, nil
		})
	})
}

func TestTheManualShowsTheRecipe(t *testing.T) {
	words := func(file string) string {
		text, err := os.ReadFile(file)
		must(t, err)
		return strings.Join(strings.Fields(string(text)), " ")
	}
	_, section, _ := strings.Cut(words("sql.md"), "### With GORM")
	_, section, _ = strings.Cut(section, "```go ")
	if recipe, _, found := strings.Cut(section, " ```"); !found || !strings.Contains(words("recipe_test.go"), recipe) {
		t.Errorf("the manual's recipe is not the one that is tested: %s", recipe)
	}
}

// shop inserts an order, and then turns the request down unless it has an item.
type shop struct {
	pb.UnimplementedShopServer
	handle handler
}

func (s shop) Guarded(ctx context.Context, request *pb.Request) (*pb.Response, error) {
	return s.handle(ctx, func(db *gorm.DB) (*pb.Response, error) {
		var order Order
		if err := db.Create(&order).Error; err != nil {
			return nil, err
		}
		if request.GetItem() == "" {
			return nil, status.Error(codes.InvalidArgument, "no item")
		}
		return &pb.Response{Run: order.ID}, nil
	})
}

// check sends a bad order, a good one and its duplicate, which must leave one row.
func check(t *testing.T, db *gorm.DB, records idempotency.Store, handle handler) {
	must(t, db.Migrator().DropTable(new(Order)))
	must(t, db.AutoMigrate(new(Order)))
	client, key := serve(t, records, handle), idempotency.UseKey(t.Name())
	if _, err := client.Guarded(t.Context(), new(pb.Request), key); status.Code(err) != codes.InvalidArgument {
		t.Fatalf("a bad order gave %v", err)
	}
	// The first call asks for no replay, so that a duplicate's answer cannot pass for its own.
	first, err := client.Guarded(t.Context(), &pb.Request{Item: "tea"}, key)
	must(t, err)
	again, err := client.Guarded(t.Context(), &pb.Request{Item: "tea"}, key, idempotency.AskReplay())
	must(t, err)
	var orders []Order
	must(t, db.Find(&orders).Error)
	if len(orders) != 1 || orders[0].ID != first.GetRun() || again.GetRun() != first.GetRun() {
		t.Errorf("the answers are %v and %v, and the rows %v", first, again, orders)
	}
}

func serve(t *testing.T, records idempotency.Store, handle handler) pb.ShopClient {
	guard, err := idempotency.New(records, idempotency.GlobalScope(),
		idempotency.WithMethod(pb.Shop_Guarded_FullMethodName, &idempotencyv1.MethodRules{Transactional: true}))
	must(t, err)
	t.Cleanup(func() { must(t, guard.Close()) })
	server := grpc.NewServer(grpc.UnaryInterceptor(guard.UnaryServerInterceptor()))
	pb.RegisterShopServer(server, shop{handle: handle})
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	conn, err := grpc.NewClient(listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithUnaryInterceptor(idempotency.UnaryClientInterceptor()))
	must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return pb.NewShopClient(conn)
}

func open(t *testing.T, dialector gorm.Dialector) (*gorm.DB, *sql.DB) {
	db, err := gorm.Open(dialector)
	must(t, err)
	pool, err := db.DB()
	must(t, err)
	t.Cleanup(func() { _ = pool.Close() })
	return db, pool
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
