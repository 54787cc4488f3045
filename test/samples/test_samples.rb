# frozen_string_literal: true

require "minitest/autorun"
require "net/http"
require "open3"
require "rbconfig"
require "socket"
require "timeout"
require "tmpdir"
require_relative "test_docs"

# Runs a sample as a user would: in a process of its own, from another directory.
class SampleTest < Minitest::Test
  TIME_LIMIT = 30

  def setup
    @directory = Dir.mktmpdir
  end

  def teardown
    FileUtils.remove_entry(@directory)
  end

  private

  def start(name, *, preload: [], **)
    program = File.expand_path("../../sample/#{name}.rb", __dir__)
    Open3.popen3(RbConfig.ruby, "-w", *preload.map { |path| "-r#{path}" }, program, *, chdir: @directory, **) do |_, out, err, child|
      Timeout.timeout(TIME_LIMIT) { yield out, err, child }
    ensure
      Process.kill(:KILL, child.pid) unless child.join(0.1)
    end
  end

  # Returns the output, the error output and the exit status.
  def sample(*, **)
    start(*, **) { |out, err, child| [out, err].map { |io| Thread.new { io.read } }.map(&:value) << child.value.exitstatus }
  end

  def assert_usage(name, *)
    out, err, status = sample(name, *)
    assert_equal ["", 1], [out, status]
    assert_includes err, "Usage: #{name}.rb"
  end
end

class TestOverlap < SampleTest
  def test_overlaps_under_the_usual_soft_limit
    out, err, status = sample("overlap", rlimit_nofile: [1024, Process.getrlimit(:NOFILE).last])
    assert_equal ["", 0], [err, status]
    assert_match(/\A1000 requests .* on 1 thread; every response is correct/, out)
    # One after another they need 200 s, so ending within TIME_LIMIT proves the overlap.
    assert_match(/^Overlapped: +[\d.]+ s$/, out)
    assert_operator Float(out[/^Sequential: +([\d.]+) s \(extrapolated/, 1]), :>=, 200
  end

  def test_accepts_each_connection_before_it_opens_the_next
    File.write("#{@directory}/backlog.rb", <<~RUBY)
      require "socket"
      opened = accepted = most = 0
      TCPSocket.singleton_class.prepend(Module.new do
        define_method(:open) do |*arguments, **options|
          most = [most, (opened += 1) - accepted].max
          super(*arguments, **options)
        end
      end)
      TCPServer.prepend(Module.new { define_method(:accept) { super().tap { accepted += 1 } } })
      at_exit { warn most }
    RUBY
    _, err, status = sample("overlap", preload: ["./backlog.rb"])
    assert_equal 0, status, err
    assert_equal 1, Integer(err)
  end

  def test_explains_a_low_hard_limit
    _, err, status = sample("overlap", rlimit_nofile: 256)
    assert_equal 1, status
    assert_match(/hard limit .* is 256/, err)
  end
end

class TestCrawler < SampleTest
  def setup
    super
    @listener = TCPServer.new("127.0.0.1", 0)
    @origin = "http://127.0.0.1:#{@listener.local_address.ip_port}"
    @threads = []
  end

  def teardown
    @threads.each { |thread| thread.kill.join }
    @listener.close
    super
  end

  def test_visits_each_page_once_and_stays_on_its_origin
    TCPServer.open("127.0.0.1", 0) do |other|
      elsewhere = "http://127.0.0.1:#{other.local_address.ip_port}/"
      pages = { "/" => page("a", "/a#top", "/moved", "/away", "/missing", elsewhere, "tel:1", "/not a link"), "/a" => page("/", "/b?x=1&amp;y=2"),
                "/b?x=1&y=2" => page, "/c" => page, "/moved" => redirect("/c"), "/away" => redirect(elsewhere) }
      serve { |path| pages.fetch(path, "HTTP/1.1 404 Not Found\r\n\r\n") }

      out, err, status = sample("crawler", @origin)
      assert_equal [["200 /", "200 /a", "200 /b?x=1&y=2", "200 /c", "302 /away", "302 /moved", "404 /missing"], 0], [results(out), status]
      assert_match(/malformed link/, err)
      assert_equal :wait_readable, other.accept_nonblock(exception: false)
    end
  end

  def test_keeps_exactly_the_given_number_of_requests_open
    arrived = Thread::Queue.new
    serve { |path| path == "/" ? page(*1..6) : Thread::Queue.new.tap { |reply| arrived << reply }.pop }
    start("crawler", "-j", "3", @origin) do |out, _, child|
      2.times do
        replies = Array.new(3) { arrived.pop }
        assert_nil arrived.pop(timeout: 0.1)
        replies.each { |reply| reply << page }
      end
      assert_equal ["200 /", *(1..6).map { |id| "200 /#{id}" }], results(out.read)
      assert_predicate child.value, :success?
    end
  end

  def test_gives_up_on_a_silent_page_and_goes_on
    serve { |path| path == "/silent" ? sleep : page("/silent", "/next") }
    out, _, status = sample("crawler", "-j", "1", "-t", "1", @origin)
    assert_equal ["200 /\nTimeout::Error /silent\n200 /next\n", 1], [out.gsub(@origin, ""), status]
  end

  def test_stops_at_the_page_limit
    serve { |path| page("#{path}x") }
    assert_equal ["200 /", "200 /x", "200 /xx"], results(sample("crawler", "-n", "3", @origin).first)
  end

  def test_rejects_bad_arguments
    [[], ["not a URL"], ["page.html"], ["-j", "0", @origin], ["-t", "soon", @origin]].each { |arguments| assert_usage("crawler", *arguments) }
  end

  private

  def serve
    @threads << Thread.new do
      loop do
        @threads << Thread.new(@listener.accept) do |socket|
          socket.write(yield(socket.gets("\r\n\r\n").split[1]))
        ensure
          socket.close
        end
      end
    end
  end

  def page(*links) = "HTTP/1.1 200 OK\r\nContent-Type: text/html\r\n\r\n#{links.map { |link| %(<a href="#{link}">link</a>) }.join}"
  def redirect(location) = "HTTP/1.1 302 Found\r\nLocation: #{location}\r\n\r\n"
  def results(out) = out.gsub(@origin, "").lines(chomp: true).sort
end

class TestHTTPServer < SampleTest
  def test_keeps_a_connection_alive
    with_server do
      socket = connect("GET /one HTTP/1.1\r\n\r\n")
      assert_equal ["200", "keep-alive", "GET /one\n"], response(socket)
      socket.write("POST /two HTTP/1.1\r\nContent-Length: 2\r\nConnection: close\r\n\r\n\xFF\n")
      assert_equal ["200", "close", "POST /two\n\xFF\n".b], response(socket)
      assert_predicate socket, :eof?
    end
  end

  def test_answers_net_http_while_another_client_stalls
    with_server do
      connect("GET /stalled")
      Net::HTTP.start("127.0.0.1", @port) do |http|
        assert_equal "7", http.head("/")["content-length"]
        assert_equal "GET /\n", http.get("/").body
      end
    end
  end

  def test_survives_bad_requests_and_resets
    with_server do |_, err|
      ["nonsense", *["Content-Length: -1", "Content-Length: 99999999", "Transfer-Encoding: chunked"].map { |line| "POST / HTTP/1.1\r\n#{line}" }].each do |head|
        assert_equal ["400", "close", ""], response(connect("#{head}\r\n\r\n"))
      end
      socket = connect("GET / HTTP/1.1\r\n\r\n")
      response(socket)
      socket.setsockopt(Socket::Option.linger(true, 0))
      socket.close
      assert_match(/ECONNRESET/, err.gets)
      assert_equal "200", response(connect("GET / HTTP/1.1\r\n\r\n")).first
    end
  end

  %w[INT TERM].each do |signal|
    define_method(:"test_shuts_down_gracefully_on_sig#{signal.downcase}") do
      with_server do |out, err, child|
        idle = connect("GET / HTTP/1.1\r\n\r\n")
        # Sent together, so the first answer shows that the second request has arrived.
        busy = connect("GET / HTTP/1.1\r\n\r\nPOST /late HTTP/1.1\r\nContent-Length: 4\r\n\r\nab")
        [idle, busy].each { |socket| response(socket) }

        Process.kill(signal, child.pid)
        assert_equal "Finishing open requests\n", out.gets
        assert_predicate idle, :eof?
        assert_raises(Errno::ECONNREFUSED) { connect("") }
        busy.write("cd")
        assert_equal ["200", "close", "POST /late\nabcd"], response(busy)
        assert_equal ["Stopped\n", "", 0], [out.read, err.read, child.value.exitstatus]
      end
    end
  end

  def test_rejects_a_bad_port
    %w[http 65536].each { |port| assert_usage("http_server", port) }
  end

  private

  def with_server
    @sockets = []
    start("http_server", "0") do |out, err, child|
      @port = Integer(out.gets[%r{\AListening on http://127\.0\.0\.1:(\d+)/$}, 1])
      yield out, err, child
    end
  ensure
    @sockets.each(&:close)
  end

  def connect(text)
    @sockets << TCPSocket.new("127.0.0.1", @port)
    @sockets.last.tap { |socket| socket.write(text) }
  end

  def response(socket)
    head = socket.gets("\r\n\r\n")
    [head.split[1], head[/^Connection: (\S+)/, 1], socket.read(Integer(head[/^Content-Length: (\d+)/, 1]))]
  end
end

class TestParallel < SampleTest
  def test_overlaps_commands_and_keeps_their_order
    File.mkfifo("#{@directory}/fifo")
    # Neither side of a FIFO opens without the other.
    script = 'if [ "$0" = reader ]; then cat fifo; else echo passed >fifo; echo written; fi'
    assert_equal ["passed\nwritten\n", "", 0], sample("parallel", "-j", "2", "sh", "-c", script, ":::", "reader", "writer")
  end

  def test_limits_the_commands_at_a_time
    script = 'mkdir lock && sleep 0.05 && rmdir lock && echo "$0"'
    assert_equal ["a\nb\nc\n", "", 0], sample("parallel", "-j", "1", "sh", "-c", script, ":::", "a", "b", "c")
  end

  def test_prints_an_output_while_later_commands_wait_to_start
    File.mkfifo("#{@directory}/fifo")
    start("parallel", "-j", "1", "sh", "-c", '[ "$0" != b ] || cat fifo; echo "$0"', ":::", "a", "b", "c") do |out, _, _|
      assert_equal "a\n", out.gets
      File.write("#{@directory}/fifo", "")
      assert_equal "b\nc\n", out.read
    end
  end

  def test_passes_items_as_they_are
    items = ["two words", "$(touch made)", "; touch made", "*", "'", "-j", "", "\xFF"]
    out, err, status = sample("parallel", "printf", "[%s]", ":::", *items)
    assert_equal [items.map { |item| "[#{item}]" }.join.b, "", 0], [out.b, err, status]
    assert_empty Dir.children(@directory)
  end

  def test_reports_each_failure_and_runs_the_rest
    out, err, status = sample("parallel", "-j", "3", "sh", "-c", 'echo "$0" >&2; exit "$0"', ":::", "3", "0", "4")
    assert_equal ["3\n0\n4\n", 1], [out, status]
    assert_match(/\A"3" failed: pid \d+ exit 3\n"4" failed: pid \d+ exit 4\n\z/, err)
  end

  def test_does_not_hand_the_command_to_a_shell
    _, err, status = sample("parallel", "touch made; true", ":::", "item")
    assert_equal 1, status
    assert_match(/"item" failed: No such file/, err)
    assert_empty Dir.children(@directory)
  end

  def test_rejects_bad_arguments
    [[], %w[echo], %w[::: a], %w[-j 0 echo ::: a], %w[-x echo ::: a]].each { |arguments| assert_usage("parallel", *arguments) }
  end
end
