# frozen_string_literal: true

require "minitest/autorun"
require "open3"
require "rbconfig"
require "socket"
require "timeout"

# Runs each Ruby block of the README and the guide as it is written, in a process of its own.
class TestDocs < Minitest::Test
  ROOT = File.expand_path("../..", __dir__)
  TIME_LIMIT = 30

  # The code of each block, by its file, its heading and its number under that heading.
  BLOCKS = %w[README.md docs/guide.md].each_with_object({}) do |file, blocks|
    section = nil
    File.read(File.join(ROOT, file), encoding: "UTF-8").scan(/^#+ ([^\n]+)|^ *``` *(\w*)[^\n]*\n(.*?)^ *```$/m) do |heading, language, code|
      section = [file, heading] if heading
      blocks[[*section, blocks.keys.count { |key| key.take(2) == section } + 1]] = code if %w[ruby rb].include?(language&.downcase)
    end
  end

  # What the guide's later blocks take from its first.
  GET = %(require "net/http"\ndef get(url) = Net::HTTP.get(URI(url)))

  # Does with the name what Itsi does. test/libraries runs the real server.
  ITSI = <<~RUBY
    def fiber_scheduler(name) = Fiber.set_scheduler(Object.const_get(name).new)
    def rackup_file(path) = path
    def ruby_thread_request_backlog_size(size) = size
  RUBY

  # The blocks that need gems, and the file in test/libraries that reads each from the guide.
  WITH_GEMS = {
    ["Puma: light workers"] => "worker_servers.rb",
    ["Puma: light workers", 2] => "test_puma.rb",
    ["Sidekiq"] => "sidekiq_jobs.rb",
    ["concurrent-ruby's pools"] => "test_light_pools.rb",
    ["Profile"] => "test_profilers.rb",
    ["Call gems that use async"] => "test_async_callers.rb"
  }.freeze

  def self.examples = @examples ||= []

  def self.example(heading, number = 1, file: "docs/guide.md", &)
    examples << [file, heading, number]
    define_method(:"test_#{heading.downcase.gsub(/\W+/, "_")}_#{number}") do
      @code = BLOCKS.fetch([file, heading, number])
      instance_exec(&)
    end
  end

  def setup
    @listener = TCPServer.new("127.0.0.1", 0)
    @requests = Thread::Queue.new
    @sockets = []
    @acceptor = Thread.new { loop { receive(@listener.accept) } }
  end

  def teardown
    @acceptor.kill.join
    [@listener, *@sockets].each(&:close)
  end

  def test_every_block_has_an_example
    assert_equal BLOCKS.keys.sort, self.class.examples.sort
  end

  example "A built-in fiber scheduler for Ruby", file: "README.md" do
    out = output(urls(40), after: "puts pages") { answer_in_batches(2, 20) }
    assert_equal pages(40), out.split
  end

  example "Start" do
    out = output(urls(30), after: "puts pages") { answer_in_batches(1, 30) }
    assert_equal pages(30), out.split
  end

  example "Limit concurrency" do
    out = output(GET, urls(40)) { answer_in_batches(2, 20) }
    assert_equal pages(40).sort, out.split.sort
  end

  # The other requests get no answer, so the program ends only if they are cancelled.
  example "Handle errors" do
    assert_equal "Gave up: Errno::ECONNREFUSED\n", output(GET, urls(2), refused_url)
  end

  example "Handle errors", 2 do
    assert_equal %(["/0", "/1", nil]\n), output(GET, urls(2), refused_url, after: "p pages") { answer_in_batches(1, 2) }
  end

  example "Race" do
    assert_equal "/1\n", output(GET, urls(3), after: "puts page") { answer(*Array.new(3) { @requests.pop }.assoc("/1")) }
  end

  example "Run something in the background" do
    out = output(GET, urls(1), "url = urls.first", after: "puts page") do |progress|
      assert_equal "...", progress.read(3)
      answer_in_batches(1, 1)
    end
    assert_match(%r{\A\.*\n/0\n\z}, out)
  end

  example "Schedule without a group" do
    out = output(GET, urls(2), refused_url) { answer_in_batches(1, 2) }
    assert_equal [*pages(2), "Failed: Errno::ECONNREFUSED"], out.lines(chomp: true).sort
  end

  example "The main program" do
    assert_equal "first\nsecond\n", output
  end

  example "A group, a light thread or a real one" do
    assert_equal "/0\n", output(GET, urls(1), "url = urls.first", after: "puts page") { answer_in_batches(1, 1) }
  end

  WITH_GEMS.each do |block, file|
    example(*block) { assert_match(/Guide\.(code|run)\(#{Regexp.escape(block.map(&:inspect).join(", "))}\)/, library_test(file)) }
  end

  example "Itsi: a fiber for each request" do
    assert_equal "Fiber::BuiltinScheduler\n", output(ITSI, after: "p Fiber.scheduler.class")
  end

  example "Puma: fan out inside a request" do
    assert_includes library_test("rails/config.ru"), "render(json: Fiber.group {"
    controller = [urls(3), "define_method(:urls) { urls }", "def render(json:) = puts(json)"]
    out = output(GET, *controller, after: "Thread.new { index; p Fiber.scheduler }.join") { answer_in_batches(1, 3) }
    assert_equal [*pages(3), "nil"], out.split
  end

  example "Keep slow requests from delaying others" do
    assert_equal "0.001\n", output(ITSI, after: <<~RUBY)
      done = false
      Fiber.schedule { nil until done }
      done = true
      p Fiber.scheduler.offload_threshold
    RUBY
  end

  example "Debug a hang" do
    start(after: "Fiber.group { |group| group.schedule { sleep }; group.schedule { loop { 1 + 1 } } }") do |_, err, child|
      assert_match(/has held the thread .*stall_threshold is 0.1 s/, err.gets)
      Process.kill(:USR1, child.pid)
      assert_match(/Fiber::Group.* has 2 member.*\n.* waits for sleep\n/, err.gets("waits for sleep\n"))
    end
  end

  example "Use more cores" do
    server = <<~RUBY
      require "etc"
      require "socket"
      def Etc.nprocessors = 2
      def serve(socket) = socket.each_line { |line| socket.puts(line.upcase) }
      server = TCPServer.new("127.0.0.1", 0)
      puts server.local_address.ip_port
    RUBY
    start(server) do |out|
      port = Integer(out.gets)
      # More than there are workers, and all stay open.
      clients = Array.new(6) { TCPSocket.new("127.0.0.1", port).tap { |socket| @sockets << socket } }
      clients.each_with_index { |socket, index| socket.puts("line #{index}") }
      assert_equal Array.new(6) { |index| "LINE #{index}\n" }, clients.map(&:gets)
    end
  end

  private

  def start(*before, after: nil)
    program = ["$stdout.sync = true", *before, @code, after].join("\n")
    Open3.popen3(RbConfig.ruby, "-e", program, pgroup: true) do |_, out, err, child|
      Timeout.timeout(TIME_LIMIT) { yield out, err, child }
    ensure
      Process.kill(:KILL, -child.pid) unless child.join(0.1)
    end
  end

  # What the program prints, given that it succeeds.
  def output(*, **)
    start(*, **) do |out, err, child|
      yield out if block_given?
      out.read.tap { assert_equal ["", 0], [err.read, child.value.exitstatus] }
    end
  end

  def library_test(path) = File.read(File.join(ROOT, "test/libraries", path))
  def pages(count) = Array.new(count) { |index| "/#{index}" }
  def urls(count) = "urls = #{pages(count).map { |path| "http://127.0.0.1:#{@listener.local_address.ip_port}#{path}" }}"

  # The port of a connection's client end is in use, and nothing listens on it.
  def refused_url
    @sockets << (socket = TCPSocket.new("127.0.0.1", @listener.local_address.ip_port))
    socket.close_write
    %(urls << "http://127.0.0.1:#{socket.local_address.ip_port}/")
  end

  def receive(socket)
    @sockets << socket
    head = socket.gets("\r\n\r\n")
    @requests << [head.split[1], socket] if head
  rescue Errno::ECONNRESET
    nil # it was cancelled
  end

  def answer(path, socket) = socket.write("HTTP/1.1 200 OK\r\nContent-Length: #{path.bytesize}\r\nConnection: close\r\n\r\n#{path}")

  # Answers, last first, only when exactly `size` requests are open.
  def answer_in_batches(count, size)
    count.times do
      batch = Array.new(size) { @requests.pop }
      assert_nil @requests.pop(timeout: 0.1)
      batch.reverse_each { |path, socket| answer(path, socket) }
    end
  end
end
