# frozen_string_literal: true

require "json"
require_relative "postgres_helper"
require_relative "rails_servers"

# The clients are plain threads: the scheduler under test is in the server.
class RailsTest < PostgresTest
  def self.request_test(name, &) = define_method(:"test_#{name.gsub(/\W+/, "_")}") { on_threads { instance_exec(&) } }

  private

  attr_reader :app

  def get(path, http = nil) = http ? http.get(path) : app.connect { |fresh| fresh.get(path) }

  def body(...)
    response = get(...)
    assert_equal "200", response.code, -> { app.output }
    response.body
  end

  def json(...) = JSON.parse(body(...), symbolize_names: true)
end

{
  ItsiThreads => nil, ItsiFibers => "Fiber::BuiltinScheduler", ItsiTunedFibers => "TunedScheduler", PumaLightWorkers => "Fiber::BuiltinScheduler"
}.each do |type, scheduler_name|
  Object.const_set(:"TestRailsUnder#{type}", Class.new(RailsTest)).class_eval do
    define_method(:setup) do
      super()
      @app = type.instance
    end

    request_test "Rails keeps its default isolation" do
      assert_equal [scheduler_name, "thread"], json("/state").values_at(:scheduler, :isolation)
    end

    request_test "under load each response belongs to its request" do
      expected = Array.new(20) { |client| (1..50).map { |id| { text: "Note #{id}", user: "#{client}-#{id}", inherited: nil } } }
      clients = strands(20) { |client| app.connect { |http| (1..50).map { |id| json("/note?id=#{id}&user=#{client}-#{id}", http) } } }
      assert_equal expected, clients.map(&:value)
    end

    request_test "500 clients that ask at once are all answered" do
      sockets = Array.new(500) { release(app.socket) }
      sockets.each_with_index { |socket, client| socket.write("GET /note?id=1&user=#{client} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n") }
      responses = sockets.map(&:read)
      assert_equal({ "200" => 500 }, responses.map { |response| response.split[1] }.tally)
      assert_equal([*0...500], responses.map { |response| Integer(response[/"user":"(\d+)"/, 1]) })
    end

    request_test "requests overlap, and keep their Current attributes while they wait" do
      holder = lock
      requests = strands(12) { |index| json("/held?key=#{@key}&id=#{index + 1}&user=#{index}") }
      wait_for_blocked(holder, 5) # the whole of the default pool
      assert_nil json("/state").fetch(:inherited)
      unlock(holder)
      assert_equal Array.new(12) { |index| { text: "Note #{index + 1}", user: index.to_s, inherited: nil } }, requests.map(&:value)
    end

    request_test "deeply nested partials render" do
      pages = strands(5) { |index| body("/nested?depth=150&user=#{index}").delete("\n") }
      assert_equal Array.new(5) { |index| "#{"(" * 151}#{index}#{")" * 151}" }, pages.map(&:value)
    end

    request_test "concurrent logins get their own answers" do
      logins = strands(4) { |index| json("/login?password=#{index.even? ? "secret" : "wrong"}").fetch(:accepted) }
      assert_equal [true, false, true, false], logins.map(&:value)
    end
  end
end

class TestRailsUnderPumaLightWorkers
  request_test "a group in a light worker overlaps its queries, and leaves no member" do
    holder = lock
    request = strand { json("/fan_out?key=#{@key}&user=first") }
    wait_for_blocked(holder, 3)
    unlock(holder)
    assert_equal [0, 1, 2], request.value
    assert_equal %w[404 504], [get("/failure").code, get("/expiry").code]
    assert_equal 0, json("/state").fetch(:members)
  end
end

class TestRailsUnderPuma < RailsTest
  def setup
    super
    @app = PumaServer.instance
  end

  request_test "the queries of a group overlap" do
    leaving_nothing do
      holder = lock
      request = strand { json("/fan_out?key=#{@key}&user=first") }
      wait_for_blocked(holder, 3)
      unlock(holder)
      assert_equal [0, 1, 2], request.value
    end
  end

  # More rounds than the pool has connections.
  request_test "a member's error is the error of its own request" do
    leaving_nothing { assert_equal ["404"] * 7, Array.new(7) { get("/failure?user=first").code } }
  end

  request_test "a timeout around a group ends its members" do
    leaving_nothing { assert_equal "504", get("/expiry?user=first").code }
  end

  private

  def leaving_nothing
    thread = json("/state").fetch(:thread)
    yield
    assert_equal({ scheduler: nil, isolation: "thread", thread:, members: 0, inherited: nil }, json("/state"))
    assert_equal({ text: "Note 2", user: "next", inherited: nil }, json("/note?id=2&user=next"))
    assert_equal ["Async::Reactor", "Note 1"], json("/sync")
  end
end
