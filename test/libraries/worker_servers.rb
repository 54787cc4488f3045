# frozen_string_literal: true

require "json"
require_relative "guide"
require_relative "helper"
require_relative "ruby_servers"

# workers.ru under one of the guide's recipes.
class WorkersServer < RackServer
  def initialize(settings = "", environment = {})
    super()
    @settings = settings
    @environment = environment
  end

  def prepare = serve(File.join(__dir__, "workers.ru"))

  private

  attr_reader :environment
end

class WorkersOnPuma < WorkersServer
  def prepare
    super
    write("puma.rb", "#{Guide.code("Puma: light workers")}\nworkers 0\n#{@settings}")
  end

  private

  def command = [*program("puma", "puma"), "--config", "puma.rb", "--bind", "tcp://#{HOST}:#{@port}", "--environment", "production"]
end

class WorkersOnItsi < WorkersServer
  def prepare
    super
    write("Itsi.rb", %(bind "http://#{HOST}:#{@port}"\nworkers 1\n#{Guide.code("Itsi: a fiber for each request")}))
  end

  private

  def command = program("itsi-server", "itsi")
end

# Each test starts a server of its own. The clients are plain threads.
class ServerTest < LibraryTest
  def self.server_test(name, &) = define_method(:"test_#{name.gsub(/\W+/, "_")}") { on_threads { instance_exec(&) } }

  private

  attr_reader :app

  def start(server)
    @app = release(server, :remove)
    app.prepare
    app.start
  end

  def get(path, http = nil) = http ? http.get(path) : app.connect { |fresh| fresh.get(path) }

  def json(...)
    response = get(...)
    assert_equal "200", response.code, -> { app.output }
    JSON.parse(response.body, symbolize_names: true)
  end

  def wait_for_output(text, count = 1) = wait_until { app.output.scan(text).size >= count }
end
